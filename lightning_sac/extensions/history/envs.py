"""What a policy remembers of an episode: the latest frames, states and actions."""

from collections.abc import Collection

import numpy as np
from torch import Tensor

from lightning_sac.core.devices import beside, library_of, torch_dtype, where_rows
from lightning_sac.core.observations import Arrays
from lightning_sac.core.spec import PREVIOUS_ACTIONS, DataSpec
from lightning_sac.errors import require


class FrameStack:
    """The latest values of some keys for a batch of environments. A first value fills the whole stack."""

    def __init__(self, keys: Collection[str], size: int) -> None:
        self.keys, self.size = keys, size
        self._frames: Arrays = {}

    def push(self, observation: Arrays, first: np.ndarray | None = None) -> Arrays:
        """Add `[B, ...]` frames and return `[B, size, ...]`. `first` marks episodes that have just begun."""
        for key in self.keys:
            new = observation[key][:, None]
            old, join = self._frames.get(key), library_of(new).concatenate
            if old is None:
                old = join([new] * self.size, axis=1)
            require(len(old) == len(new), "The batch size changed within an episode. Call reset() first.")
            self._frames[key] = join([old[:, 1:], new], axis=1)
            if first is not None and first.any():
                self._frames[key] = where_rows(first, new, self._frames[key])
        return observation | self._frames


class ObservationStack:
    """From single observations to those of a spec with `frame_stack` or `history`."""

    def __init__(self, spec: DataSpec) -> None:
        groups = (spec.stacked_keys, spec.frame_stack), (spec.history_keys, spec.history)
        self._stacks = [FrameStack(keys, size) for keys, size in groups if keys]
        self._actions = FrameStack([PREVIOUS_ACTIONS], spec.history - 1)
        self._blank = spec.blank_action if spec.history > 1 else None
        self._taken: np.ndarray | None = None

    def record(self, actions: np.ndarray) -> None:
        """Note the `[B, ...]` actions that lead to the next observation."""
        if self._blank is not None:
            flat, dtype = actions.reshape(len(actions), -1), self._blank.dtype
            self._taken = flat.to(torch_dtype(dtype)) if isinstance(flat, Tensor) else flat.astype(dtype)

    def push(self, observation: Arrays, first: np.ndarray | None = None) -> Arrays:
        """Add a batch of observations and return their stacks. `first` marks episodes that have begun."""
        if self._blank is not None:
            like = next(iter(observation.values()))
            taken = beside(like, np.tile(self._blank, (len(like), 1))) if self._taken is None else self._taken
            require(len(taken) == len(like), "The batch size changed within an episode. Call reset() first.")
            if first is not None:
                taken = where_rows(first, beside(like, self._blank), taken)
            observation = self._actions.push(observation | {PREVIOUS_ACTIONS: taken}, first)
        for stack in self._stacks:
            observation = stack.push(observation, first)
        return observation
