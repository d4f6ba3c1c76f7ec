"""The logged actions that a chunk imitates."""

from typing import Any

import torch
from torch import Tensor

from lightning_sac.core.batch import CHUNK
from lightning_sac.data.replay.storage import Storage


def chunks(length: int, storage: Storage, rows: Any, reach: Any) -> dict[str, Tensor]:
    """A `SampleWindow.extras`, once it has its `length`."""
    return {CHUNK: torch.as_tensor(storage.actions[storage.later(rows, length, reach)])}
