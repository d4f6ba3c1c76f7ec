"""Where the actors are, and how they reach the learner."""

import ipaddress
import math
import os
import re
from contextlib import suppress
from dataclasses import dataclass

from lightning_sac.errors import UsageError, require

TOKEN_VARIABLE, SHORTEST_TOKEN = "LIGHTNING_SAC_TOKEN", 16
"""The token is no option, since options are written to checkpoints and logs."""


@dataclass(frozen=True)
class RealtimeSettings:
    """Acting in another process, which never waits for the learner.

    Args:
        rate: Steps a second of an actor that runs `env` on this machine.
        listen: HOST:PORT, or a port on the loopback address, for actors from `lightning-sac act`.
        certificate: The PEM file of the learner's certificate. With `key`, it turns TLS on.
        key: The PEM file of that certificate's private key.
        folder: Where the actor on this machine keeps its steps. By default, `realtime` in the Trainer's
            `default_root_dir`.
        patience: The seconds for which that actor goes on after the learner has been killed.
    """

    rate: float | None = None
    listen: str | int | None = None
    certificate: str | None = None
    key: str | None = None
    folder: str | None = None
    patience: float = 300.0

    def __post_init__(self) -> None:
        require(self.rate is None or 0 < self.rate < math.inf, f"rate must be positive, not {self.rate}.")
        require(self.patience >= 0, f"patience cannot be negative: {self.patience}.")
        require(bool(self.certificate) == bool(self.key), "TLS needs both certificate and key.")
        require(self.listen is not None or not self.key, "certificate and key need listen.")
        require(self.rate or not self.folder, "folder is for the actor that rate starts.")
        if self.listen is not None:
            split_address(self.listen)

    @property
    def wanted(self) -> bool:
        return self.rate is not None or self.listen is not None


def split_address(address: str | int) -> tuple[str, int]:
    found = re.fullmatch(r"(?:([\w.-]*|\[[\da-fA-F:]+\]):)?(\d{1,5})", str(address))
    if found is None or int(found[2]) > 65_535:
        raise UsageError(f"An address is HOST:PORT or a port, such as 192.168.1.5:7400, and not {address!r}.")
    return found[1] or "127.0.0.1", int(found[2])


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    return host == "localhost"


def token_for(host: str) -> str | None:
    """Only the loopback address may go without."""
    token = os.environ.get(TOKEN_VARIABLE, "").strip()
    require(
        token or is_loopback(host),
        f"{host} is not the loopback address, so it needs a token. Set {TOKEN_VARIABLE} to the same secret "
        "for the learner and its actors, such as one from `openssl rand -hex 16`.",
    )
    require(
        not token or (len(token) >= SHORTEST_TOKEN and token.isascii() and token.isprintable()),
        f"{TOKEN_VARIABLE} must have at least {SHORTEST_TOKEN} characters, all of them ASCII.",
    )
    return token or None
