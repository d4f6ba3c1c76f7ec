"""The noise that the policy explores with."""

import numpy as np


class HeldNoise:
    """Standard normal vectors, each kept for a random number of steps, so that exploration has a direction.

    A vector lasts `n` steps with a probability proportional to `1 / n^2`, up to `longest`.
    """

    def __init__(self, envs: int, actions: int, longest: int, rng: np.random.Generator) -> None:
        weights = np.arange(1.0, longest + 1) ** -2
        self._cumulative, self._rng = weights.cumsum()[:-1] / weights.sum(), rng
        self._noise, self._left = np.zeros((envs, actions), np.float32), np.zeros(envs, np.int64)

    def draw(self) -> np.ndarray:
        """`[envs, actions]` for the next step."""
        fresh = self._rng.standard_normal(self._noise.shape, np.float32)
        if not len(self._cumulative):
            return fresh
        held, lengths = self._left > 0, self._cumulative.searchsorted(self._rng.random(len(fresh)))
        self._left = np.where(held, self._left - 1, lengths)
        self._noise = np.where(held[:, None], self._noise, fresh)
        return self._noise
