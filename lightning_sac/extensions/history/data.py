"""Stacking stored observations, as `HistoryPlayer` does while it acts."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from lightning_sac.core.batch import Observation
from lightning_sac.core.devices import to_device
from lightning_sac.core.spec import PREVIOUS_ACTIONS
from lightning_sac.data.replay.storage import Select, Storage


class Stacks:
    """A `SampleWindow.stack` that gives each key in `lengths` so many steps, the newest last.

    With a `history`, it adds the actions between so many steps, or `blank` for those before an episode.
    """

    def __init__(self, lengths: Mapping[str, int], history: int = 1, blank: np.ndarray | None = None) -> None:
        self.lengths, self.history, self.blank = lengths, history, blank
        self._depth = max([history, *lengths.values()])
        self._blanks: dict[tuple[torch.device, torch.dtype], Tensor] = {}  # A CUDA graph cannot make them.

    def __call__(
        self, storage: Storage, select: Select, newest: Tensor, before: Tensor | None
    ) -> Observation:
        if before is None:
            slots = storage.earlier(newest, self._depth)
        else:
            slots = torch.cat([storage.earlier(before, self._depth - 1), newest[:, None]], dim=1)
        observation = {}
        for key in storage.observations:
            wanted = slots[:, -self.lengths[key] :] if key in self.lengths else newest
            observation[key] = select(storage, key, wanted.flatten()).unflatten(0, wanted.shape)
        if self.history > 1:
            earlier, later = slots[:, -self.history : -1], slots[:, 1 - self.history :]
            actions = storage.actions[earlier].reshape(*earlier.shape, -1)
            if (kind := (actions.device, actions.dtype)) not in self._blanks:
                self._blanks[kind] = to_device(torch.tensor(self.blank), *kind)
            observation[PREVIOUS_ACTIONS] = actions.where((earlier != later)[..., None], self._blanks[kind])
        return observation
