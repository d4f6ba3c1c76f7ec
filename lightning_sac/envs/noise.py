"""The randomness of exploration: the warm-up's actions, and the noise that the policy gets afterwards."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from lightning_sac.core.observations import Arrays, as_array
from lightning_sac.core.spec import DataSpec
from lightning_sac.networks.build import action_mask


class RandomActions:
    """Uniform ones, among the choices that an observation's mask allows."""

    def __init__(self, spec: DataSpec, rng: np.random.Generator) -> None:
        self.spec, self.rng, self._mask = spec, rng, action_mask(spec)

    def __call__(self, observation: Arrays, count: int) -> np.ndarray:
        spec = self.spec
        actions = self.rng.uniform(spec.action_low, spec.action_high, (count, len(spec.action_low)))
        if spec.discrete_actions:
            scores = 1 + self.rng.random((count, sum(spec.choices)))
            if self._mask:
                masks = {key: torch.tensor(as_array(observation[key])) for key in spec.mask_keys}
                scores *= self._mask(masks).numpy()
            groups = np.split(scores, np.cumsum(spec.choices)[:-1], axis=1)
            for index, group in zip(spec.discrete_actions, groups, strict=True):
                actions[:, index] = spec.action_low[index] + group.argmax(1)
        return actions


class HeldNoise:
    """Standard normal vectors, each kept for a random number of steps, so that exploration has a direction.

    A vector lasts `n` steps with a probability proportional to `1 / n^2`, up to `longest`.
    """

    def __init__(self, envs: int, actions: int, longest: int, rng: np.random.Generator) -> None:
        weights = np.arange(1.0, longest + 1) ** -2
        self._cumulative, self._rng = weights.cumsum()[:-1] / weights.sum(), rng
        self._noise, self._left = np.zeros((envs, actions), np.float32), np.zeros(envs, np.int64)

    def __call__(self) -> np.ndarray:
        fresh = self._rng.standard_normal(self._noise.shape, np.float32)
        held, lengths = self._left > 0, self._cumulative.searchsorted(self._rng.random(len(fresh)))
        self._left = np.where(held, self._left - 1, lengths)
        self._noise = np.where(held[:, None], self._noise, fresh)
        return self._noise


def held_noise(envs: int, actions: int, longest: int, rng: np.random.Generator) -> Callable[[], Any]:
    """A function that gives each step's `[envs, actions]`."""
    fresh = partial(rng.standard_normal, (envs, actions), np.float32)
    return HeldNoise(envs, actions, longest, rng) if longest > 1 else fresh
