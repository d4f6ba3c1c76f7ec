"""What a policy remembers of an episode: the latest frames, states and actions."""

from collections.abc import Collection

import numpy as np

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
            old = self._frames.get(key)
            if old is None:
                old = new.repeat(self.size, axis=1)
            require(len(old) == len(new), "The batch size changed within an episode. Call reset() first.")
            self._frames[key] = np.concatenate([old[:, 1:], new], axis=1)
            if first is not None:
                self._frames[key][first] = new[first]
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
            self._taken = actions.reshape(len(actions), -1).astype(self._blank.dtype)

    def push(self, observation: Arrays, first: np.ndarray | None = None) -> Arrays:
        """Add a batch of observations and return their stacks. `first` marks episodes that have begun."""
        if self._blank is not None:
            count = len(next(iter(observation.values())))
            taken = np.tile(self._blank, (count, 1)) if self._taken is None else self._taken
            require(len(taken) == count, "The batch size changed within an episode. Call reset() first.")
            if first is not None:
                taken = np.where(first[:, None], self._blank, taken)
            observation = self._actions.push(observation | {PREVIOUS_ACTIONS: taken}, first)
        for stack in self._stacks:
            observation = stack.push(observation, first)
        return observation
