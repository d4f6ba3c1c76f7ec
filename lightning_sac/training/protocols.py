"""How the data module and the callbacks see the learner, and the learner its data."""

from typing import Any, Protocol

import numpy as np
from lightning.pytorch import Trainer
from torch import Tensor

from lightning_sac.core.distributed import DistributedContext
from lightning_sac.core.observations import Arrays
from lightning_sac.core.spec import DataSpec
from lightning_sac.networks.agent import Agent
from lightning_sac.settings import Settings

ALGORITHM = ("update_networks", "td_target", "critic_losses", "actor_losses", "update_targets")
"""The methods of `SAC` that make an update."""


class Learner(Protocol):
    settings: Settings
    ranks: DistributedContext
    trained: bool
    last_metrics: dict[str, Any]

    @property
    def agent(self) -> Agent: ...

    def explore(self, observation: Arrays, noise: np.ndarray) -> np.ndarray: ...

    def add_encoder_part(self, part: dict[str, Any], raw_keys: list[str]) -> None: ...


class DataSource:
    """What a run asks of its data. `ReplayDataModule` extends it, and as it is, it stands for any loader."""

    spec: DataSpec
    ranks: DistributedContext
    replay_folder: str | None = None

    def match_model(self, model: DataSpec) -> None:
        """Serve logs as a trained model knows them: the columns in its order, and its choices as such."""

    @property
    def client_ids(self) -> list[int | str]:
        return []

    @property
    def eval_env_id(self) -> str | None:
        return None

    @property
    def scoring(self) -> int | None:
        """A checksum of all that decides what a validation return means."""
        return None

    @property
    def episode_length(self) -> int | None:
        """The time limit of the training environment, if it is known."""
        return None

    @property
    def suited_update_ratio(self) -> float:
        """The most that suit it, for a model that has not been told how many to make."""
        return 1.0

    @property
    def wants_td_errors(self) -> bool:
        return False

    @property
    def failure(self) -> Exception | None:
        """That of this rank's environment, while the run goes on to a point where all ranks can save."""
        return None

    def report_td_errors(self, td_errors: Tensor) -> None:
        """Hear how far the critics were from their target in each row of the latest batch."""

    def take_progress(self) -> tuple[int, list[tuple[float, int]]] | None:
        """This rank's environment steps, and the episodes that ended since the last call. None if offline."""
        return None

    def updates_left(self) -> int | None:
        """Until the data's own limit ends the run, if it has one."""
        return None

    def finish_collecting(self) -> None:
        """Training has ended, and the last checkpoint is yet to be written."""

    def collection_metrics(self) -> dict[str, float]:
        """Its own, to be logged under `train/`."""
        return {}

    def prune_replay(self) -> None:
        """Delete the side files that the latest checkpoint does without."""


def overrides(model: Any, name: str) -> bool:
    """Whether this method of a `SAC` is somebody's own: a subclass's, a patch, or one set on the object."""
    origin = getattr(getattr(model, name, None), "__module__", "")
    return hasattr(model, name) and origin != "lightning_sac.module"


def data_source(trainer: Trainer) -> DataSource:
    learner: Any = trainer.lightning_module
    return learner.data_source
