"""Groups of `ReplayDataModule` settings. Wherever one is expected, a dict of some of its fields will do."""

from dataclasses import dataclass
from typing import Literal

from lightning_sac.errors import require

RECENCY, RELABEL = 1.0, 0.8


@dataclass(frozen=True)
class SamplingSettings:
    """Where the rows of a batch come from.

    Args:
        clients: `size` makes every row equally likely, and `equal` every client.
        public_share: The part of the data set's rows that comes from the public pool, if there is one.
        dataset_share: With an environment, the part that comes from the data set and from interventions.
        recency: An online row's probability grows with its place in the buffer, to this power. 0 is uniform.
            None is 1 with an environment alone and the default sampler, and else 0.
    """

    clients: Literal["size", "equal"] = "size"
    public_share: float = 0.1
    dataset_share: float = 0.5
    recency: float | None = None

    def __post_init__(self) -> None:
        for name in ("public_share", "dataset_share"):
            require(0 <= getattr(self, name) <= 1, f"{name} must be in [0, 1], not {getattr(self, name)}.")
        require(0 <= (self.recency or 0) <= 100, f"recency must be from 0 to 100, not {self.recency}.")


@dataclass(frozen=True)
class BufferSettings:
    """Where transitions are kept.

    Args:
        capacity: Online transitions kept, over all ranks. None is a million, or as many as the run can take.
        directory: Keep online observations in memory-mapped files in this folder.
        on_device: Keep transitions on the training device. None does so on CUDA when they fit easily.
    """

    capacity: int | None = None
    directory: str | None = None
    on_device: bool | None = None

    def __post_init__(self) -> None:
        require(
            self.capacity is None or self.capacity > 0, f"capacity must be positive, not {self.capacity}."
        )
        require(not (self.directory and self.on_device), "choose either directory or on_device.")


@dataclass(frozen=True)
class GoalSettings:
    """Hindsight relabelling, for an environment with `achieved_goal`, `desired_goal` and `compute_reward`.

    Args:
        relabel: The part of a batch whose goal becomes one that was achieved later in the episode. None is
            0.8 where that is possible, and 0 turns it off.
        horizon: The new goal is one of the next so many steps.
        moving_share: The default sampler takes this part of a batch from rows after which the achieved goal
            moves.
        noise: Scales the noise on a new goal. At 1 it is about as wide as the reward's tolerance.
    """

    relabel: float | None = None
    horizon: int = 100
    moving_share: float = 0.5
    noise: float = 1.0

    def __post_init__(self) -> None:
        for name in ("relabel", "moving_share"):
            value = getattr(self, name)
            require(0 <= (value or 0) <= 1, f"{name} must be in [0, 1], not {value}.")
        require(self.horizon >= 1, f"horizon must be at least 1, not {self.horizon}.")
        require(self.noise >= 0, f"noise cannot be negative: {self.noise}.")
