"""Where the actors are, and how they reach the learner."""

import ipaddress
import math
import os
import re
import secrets
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from lightning_sac.errors import UsageError, require
from lightning_sac.utils.files import atomic_write, cache_folder

TOKEN_VARIABLE, SHORTEST_TOKEN = "LIGHTNING_SAC_TOKEN", 16
"""The token is no option, since options are written to checkpoints and logs."""
PATIENCE = 300.0


@dataclass(frozen=True)
class RealtimeSettings:
    """Acting in another process, which never waits for the learner.

    Args:
        rate: Steps a second of an actor that runs `env` on this machine.
        listen: HOST:PORT, or a port on the loopback address, for actors from `lightning-sac act`.
        certificate: The PEM file of the learner's certificate. With `key`, it turns TLS on, which any
            address but the loopback needs.
        key: The PEM file of that certificate's private key.
        folder: Where the actor on this machine keeps its steps. By default, `realtime` in the Trainer's
            `default_root_dir`.
        patience: The seconds after which that actor closes the robot if the learner has been killed.
    """

    rate: float | None = None
    listen: str | int | None = None
    certificate: str | None = None
    key: str | None = None
    folder: str | None = None
    patience: float = PATIENCE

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


def token_for(host: str, tls: bool) -> str:
    """That of the environment. Without one, the loopback address takes this user's own."""
    token = os.environ.get(TOKEN_VARIABLE, "").strip()
    require(
        (token and tls) or is_loopback(host),
        f"{host} is not the loopback address, so it needs a token and TLS. Give the learner "
        f"realtime.certificate and realtime.key, and its actors --tls. Set {TOKEN_VARIABLE} to the same "
        "secret for all, such as one from `openssl rand -hex 16`.",
    )
    token = token or _users_token()
    require(
        len(token) >= SHORTEST_TOKEN and token.isascii() and token.isprintable(),
        f"{TOKEN_VARIABLE} must have at least {SHORTEST_TOKEN} characters, all of them ASCII.",
    )
    return token


def _users_token() -> str:
    """From a file that only this user can read. Whoever needs it first makes it."""
    path = cache_folder() / "token"
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            write_privately(path, secrets.token_hex(16))
    found = path.stat()
    private = os.name != "posix" or (found.st_uid == os.geteuid() and not found.st_mode & 0o077)
    require(private, f"Other users can read the token in {path}. Delete that file, or set {TOKEN_VARIABLE}.")
    return path.read_text(encoding="ascii")


def write_privately(target: Path, text: str) -> None:
    with atomic_write(target, overwrite=True) as path:
        path.touch(0o600)
        path.write_text(text, encoding="ascii")
