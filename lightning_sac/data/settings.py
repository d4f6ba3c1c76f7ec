"""Groups of `ReplayDataModule` settings. Wherever one is expected, a dict of some of its fields will do."""

import math
import re
from dataclasses import dataclass
from typing import Literal

from lightning_sac.core.options import (
    NOT_NEGATIVE,
    POSITIVE,
    Range,
    SettingsGroup,
    at_least,
    between,
    setting,
)
from lightning_sac.errors import UsageError, require

PATIENCE = 300.0


@dataclass(frozen=True)
class SamplingSettings(SettingsGroup):
    """Where the rows of a batch come from.

    Args:
        clients: `size` makes every row equally likely, and `equal` every client.
        public_share: The part of the data set's rows that comes from the public pool, if there is one.
        dataset_share: With an environment, the part that comes from the data set and from interventions.
        recency: An online row's probability grows with its position in the buffer, to this power. 0 is
            uniform. None is 1 with an environment alone, and else 0.
    """

    clients: Literal["size", "equal"] = "size"
    public_share: float = setting(0.1, between(0, 1))
    dataset_share: float = setting(0.5, between(0, 1))
    recency: float | None = setting(None, between(0, 100))


@dataclass(frozen=True)
class BufferSettings(SettingsGroup):
    """Where transitions are kept.

    Args:
        capacity: Online transitions kept, over all ranks. None is a million, or as many as the run can take.
        directory: Keep online observations in memory-mapped files in this folder.
        on_device: Keep transitions on the training device. None does so on CUDA when they fit easily.
    """

    capacity: int | None = setting(None, POSITIVE)
    directory: str | None = None
    on_device: bool | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require(not (self.directory and self.on_device), "choose either directory or on_device.")


@dataclass(frozen=True)
class GoalSettings(SettingsGroup):
    """Hindsight relabelling, for an environment with `achieved_goal`, `desired_goal` and `compute_reward`.

    Args:
        relabel: The part of a batch whose goal becomes one that was achieved later in the episode. None is
            0.8 where that is possible, and 0 turns it off.
        horizon: The new goal is one of the next so many steps.
        moving_share: A `ClientSampler` takes this part of a batch from rows after which the achieved goal
            moves.
        noise: Scales the noise on a new goal. At 1 it is about as wide as the reward's tolerance.
    """

    relabel: float | None = setting(None, between(0, 1))
    horizon: int = setting(100, at_least(1))
    moving_share: float = setting(0.5, between(0, 1))
    noise: float = setting(1.0, NOT_NEGATIVE)


@dataclass(frozen=True)
class PlantSettings(SettingsGroup):
    """Training in a model of the plant, which is learned from the data set.

    Args:
        enabled: Whether to do so.
        setpoints: Each controlled reading's name, with that of its set-point. By default, a set-point is a
            column of steps and ramps that a reading keeps close to.
    """

    enabled: bool = False
    setpoints: dict[str, str] | None = None

    def __post_init__(self) -> None:
        require(self.enabled or self.setpoints is None, "setpoints are for a model of the plant: enable it.")


@dataclass(frozen=True)
class RealtimeSettings(SettingsGroup):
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

    rate: float | None = setting(None, Range(lambda rate: 0 < rate < math.inf, "must be positive"))
    listen: str | int | None = None
    certificate: str | None = None
    key: str | None = None
    folder: str | None = None
    patience: float = setting(PATIENCE, NOT_NEGATIVE)

    def __post_init__(self) -> None:
        super().__post_init__()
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
