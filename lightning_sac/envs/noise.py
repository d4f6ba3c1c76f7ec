"""The randomness of exploration: the warm-up's actions, and the noise that the policy gets afterwards."""

from collections.abc import Callable
from functools import partial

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


def held_noise(envs: int, actions: int, longest: int, rng: np.random.Generator) -> Callable[[], np.ndarray]:
    """Gives each step's standard normal `[envs, actions]`. Holding a row gives exploration a direction.

    A row lasts `n` steps with a probability proportional to `1 / n^2`, up to `longest`.
    """
    fresh_noise = partial(rng.standard_normal, (envs, actions), np.float32)
    weights = np.arange(1.0, longest + 1) ** -2
    cumulative = weights.cumsum()[:-1] / weights.sum()
    noise, left = np.zeros((envs, actions), np.float32), np.zeros(envs, np.int64)

    def draw() -> np.ndarray:
        nonlocal noise, left
        fresh, lengths, held = fresh_noise(), cumulative.searchsorted(rng.random(envs)), left > 0
        noise, left = np.where(held[:, None], noise, fresh), np.where(held, left - 1, lengths)
        return noise

    return draw if longest > 1 else fresh_noise
