"""Playing the actions of a policy that gives several steps at once."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from lightning_sac.core.devices import beside, copy_of, where_rows
from lightning_sac.core.observations import Arrays
from lightning_sac.core.player import Act, Player
from lightning_sac.core.spec import DataSpec


class ChunkPlayer(Player):
    """Hands out a chunk one step at a time. A new episode or an intervention discards the rest of it."""

    def __init__(self, spec: DataSpec, inner: Player) -> None:
        super().__init__(spec)
        self._inner, self._shape = inner, spec.action_shape
        self._chunks: Any = None
        self._left = np.zeros(0, np.int64)

    def observe(self, observation: Arrays, first: np.ndarray | None = None) -> Arrays:
        if first is not None and len(self._left):
            self._left[first] = 0
        return self._inner.observe(observation, first)

    def choose(self, policy: Act, observation: Arrays) -> Any:
        """It calls the policy only if an environment has played all of its chunk."""
        count = len(next(iter(observation.values())))
        if len(self._left) != count:
            self._chunks, self._left = None, np.zeros(count, np.int64)
        if (used_up := self._left == 0).any():
            new = copy_of(self._inner.choose(policy, observation)).reshape(count, -1, *self._shape)
            self._chunks = new if used_up.all() else where_rows(used_up, new, self._chunks)
            self._left[used_up] = new.shape[1]
        steps, self._left = self._chunks.shape[1] - self._left, self._left - 1
        return self._chunks[beside(self._chunks, np.arange(count)), beside(self._chunks, steps)]

    def record(self, actions: Any, overridden: Sequence[int] = ()) -> None:
        if overridden and len(self._left):
            self._left[overridden] = 0
        self._inner.record(actions, overridden)
