"""Playing the actions of a policy that gives several steps at once."""

from collections.abc import Callable
from math import prod

import numpy as np

from lightning_sac.core.devices import beside, copy_of, where_rows
from lightning_sac.core.observations import Arrays


class ChunkPlayer:
    """Hands out one step at a time for a batch of environments. Single actions pass through."""

    def __init__(self, action_shape: tuple[int, ...]) -> None:
        self._shape, self._size = action_shape, prod(action_shape)
        self._chunks: np.ndarray | None = None
        self._next = np.zeros(0, np.int64)

    def __call__(self, act: Callable[[Arrays], np.ndarray], observation: Arrays) -> np.ndarray:
        """`[B, ...]`. It calls `act` only if an environment has played all of its chunk."""
        count = len(next(iter(observation.values())))
        if self._chunks is None or len(self._chunks) != count:
            actions = act(observation)
            if prod(np.shape(actions)) <= count * self._size:
                return actions
            self._chunks, self._next = self._as_chunks(actions, count), np.zeros(count, np.int64)
        if (played := self._next >= self._chunks.shape[1]).any():
            self._chunks = where_rows(played, self._as_chunks(act(observation), count), self._chunks)
            self._next[played] = 0
        self._next += 1
        return self._chunks[beside(self._chunks, np.arange(count)), beside(self._chunks, self._next - 1)]

    def drop(self, envs: np.ndarray | list[int]) -> None:
        """These environments get a new chunk on their next step."""
        if self._chunks is not None:
            self._next[envs] = self._chunks.shape[1]

    def _as_chunks(self, actions: np.ndarray, count: int) -> np.ndarray:
        return copy_of(actions).reshape(count, -1, *self._shape)
