"""How the data module and the callbacks see the learner, and the learner the data module."""

from pathlib import Path
from typing import Any, Protocol

import numpy as np

from lightning_sac.core.distributed import DistributedContext
from lightning_sac.core.observations import Arrays
from lightning_sac.core.spec import DataSpec
from lightning_sac.networks.agent import Agent
from lightning_sac.settings import Settings


class Learner(Protocol):
    settings: Settings
    ranks: DistributedContext
    trained: bool
    last_metrics: dict[str, Any]
    """The metrics of the last update, as tensors, arrays or numbers."""

    @property
    def agent(self) -> Agent: ...

    def explore(self, observation: Arrays, noise: np.ndarray) -> np.ndarray:
        """Actions in the environment's units, for raw observations and standard normal noise `[B, A]`."""

    def add_encoder_part(self, part: dict[str, Any], raw_keys: list[str]) -> None:
        """Encode some keys with a module of their own, and leave `raw_keys` unnormalised for it."""


class DataSource(Protocol):
    spec: DataSpec
    ranks: DistributedContext
    batch_size: int
    replay_folder: Path | None

    @property
    def client_ids(self) -> list[int | str]: ...

    @property
    def eval_env_id(self) -> str | None: ...

    def take_progress(self) -> tuple[int, list[tuple[float, int]]] | None:
        """This rank's environment steps, and the episodes that ended since the last call. None if offline."""

    def prune_replay(self) -> None: ...
