"""What a frozen network makes of stored frames, computed once for each."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from lightning_sac.data.replay.memory import allocate, require_room

Extractor = Callable[[Tensor], Tensor]
CHUNK = 64


class FeatureCache:
    """For the frames of one key. A frame's features are computed when it is first sampled."""

    def __init__(self, frames: Tensor, extract: Extractor, directory: Path | None) -> None:
        self.frames, self.extract, self.directory = frames, extract, directory
        self._known = np.zeros(len(frames), bool)
        self._values: Tensor | None = None

    def select(self, slots: Tensor) -> Tensor:
        wanted = slots.cpu().numpy()
        missing = np.unique(wanted[~self._known[wanted]])
        for start in range(0, len(missing), CHUNK):
            index = torch.from_numpy(missing[start : start + CHUNK]).to(self.frames.device)
            values = self.extract(self.frames.index_select(0, index)).to(self.frames.device)
            if self._values is None:
                shape, dtype = (len(self.frames), *values.shape[1:]), values[:0].cpu().numpy().dtype
                require_room(shape[0] * values[0].nbytes, values.device, self.directory)
                self._values = allocate(shape, dtype, values.device, self.directory)
            self._values[index] = values
        self._known[missing] = True
        assert self._values is not None
        return self._values.index_select(0, slots)

    def forget(self, slots: np.ndarray) -> None:
        """Call it when these frames are overwritten."""
        self._known[slots] = False
