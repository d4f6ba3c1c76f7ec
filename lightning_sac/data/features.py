"""What a frozen network makes of stored frames, computed once for each."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

Extractor = Callable[[Tensor], Tensor]
CHUNK = 64


class FeatureCache:
    """For the frames of one key. A frame's features are computed when it is first sampled."""

    def __init__(self, frames: Tensor, extract: Extractor) -> None:
        self.frames, self.extract = frames, extract
        self._known = np.zeros(len(frames), bool)
        self._values: Tensor | None = None

    def select(self, slots: Tensor) -> Tensor:
        wanted = slots.cpu().numpy()
        missing = np.unique(wanted[~self._known[wanted]])
        for start in range(0, len(missing), CHUNK):
            index = torch.from_numpy(missing[start : start + CHUNK]).to(self.frames.device)
            values = self.extract(self.frames.index_select(0, index)).to(self.frames.device)
            if self._values is None:
                self._values = values.new_empty(len(self.frames), *values.shape[1:])
            self._values[index] = values
        self._known[missing] = True
        assert self._values is not None
        return self._values.index_select(0, slots)

    def forget(self, slots: np.ndarray) -> None:
        """Call it when these frames are overwritten."""
        self._known[slots] = False
