"""The noise that the policy explores with."""

from bisect import bisect_left

import numpy as np


class HeldNoise:
    """Standard normal vectors, each kept for a random number of steps, so that exploration has a direction.

    A vector lasts `n` steps with a probability proportional to `1 / n^2`, up to `longest`.
    """

    def __init__(self, envs: int, actions: int, longest: int, rng: np.random.Generator) -> None:
        weights = np.arange(1.0, longest + 1) ** -2
        self._cumulative, self._rng = (weights.cumsum()[:-1] / weights.sum()).tolist(), rng
        self._noise, self._left = np.zeros((envs, actions), np.float32), [0] * envs

    def draw(self) -> np.ndarray:
        """`[envs, actions]` for the next step."""
        fresh = self._rng.standard_normal(self._noise.shape, np.float32)
        if not self._cumulative:
            return fresh
        for env, chance in enumerate(self._rng.random(len(fresh)).tolist()):
            if self._left[env]:
                fresh[env] = self._noise[env]
                self._left[env] -= 1
            else:
                self._left[env] = bisect_left(self._cumulative, chance)
        self._noise = fresh
        return fresh
