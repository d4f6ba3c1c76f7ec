"""Playing whole episodes to score a policy."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from lightning_sac.core.batch import Episodes
from lightning_sac.core.devices import dtype_on, on_device, torch_dtype
from lightning_sac.core.observations import Arrays, match_keys, resize_images
from lightning_sac.core.spec import DataSpec
from lightning_sac.envs.vector import Environments
from lightning_sac.errors import UsageError
from lightning_sac.extensions.chunks.envs import ChunkPlayer
from lightning_sac.extensions.history.envs import ObservationStack

Act = Callable[[Arrays], np.ndarray]
"""From a batch of observations, frames stacked, to actions in the environment's units, or chunks of them."""

LONG_EPISODE, LONGEST_EPISODE = 2_000, 100_000
"""Without a time limit, an episode gets a warning at the first length, and fails at the second."""


class ObservationAdapter:
    """An environment's observations as the learner gets them: under its keys, frames resized and stacked."""

    def __init__(self, envs: Environments, spec: DataSpec) -> None:
        self._features, self.stack = spec.unstacked(), ObservationStack(spec)
        self.names = match_keys(envs.features, self._features)

    def renamed(self, observation: Arrays) -> Arrays:
        return {
            key: resize_images(observation[name], self._features[key]) for key, name in self.names.items()
        }


class ActionClip:
    """`DataSpec.clip` for arrays and for tensors, without converting the bounds on every step."""

    def __init__(self, spec: DataSpec) -> None:
        bounds: Any = {"action_low": np.array(spec.action_low), "action_high": np.array(spec.action_high)}
        self._spec, self._bounds = replace(spec, **bounds), list[torch.Tensor]()

    def __call__(self, actions: Any) -> Any:
        spec = self._spec
        if not isinstance(actions, torch.Tensor):
            return spec.clip(actions)
        dtype = dtype_on(actions.device, torch_dtype(spec.action_dtype))
        if not self._bounds:
            self._bounds = [
                on_device(actions.device, end).to(dtype) for end in (spec.action_low, spec.action_high)
            ]
        flat = actions.reshape(len(actions), -1)
        flat = flat.round() if flat.is_floating_point() and not dtype.is_floating_point else flat
        return flat.to(dtype).clamp(*self._bounds).reshape(-1, *spec.action_shape)


def play(envs: Environments, spec: DataSpec, act: Act, seeds: range) -> Episodes:
    """One episode for each seed, all at once. There can be as many seeds as environments."""
    view, clip = ObservationAdapter(envs, spec), ActionClip(spec)
    observation, player = envs.reset(seeds.start), ChunkPlayer(spec.action_shape)
    returns, lengths, success = np.zeros(envs.count), np.zeros(envs.count), np.full(envs.count, np.nan)
    playing, success_once = np.arange(envs.count) < len(seeds), success
    while playing.any():
        actions = clip(envs.as_native(player(act, view.stack.push(view.renamed(observation)))))
        view.stack.record(actions)
        step = envs.step(actions)
        observation = step.observation
        returns += step.reward * playing
        lengths += playing
        success = np.where(playing, step.success, success)
        success_once = np.fmax(success_once, success)
        playing &= ~(step.terminated | step.truncated)
        refuse_endless(envs, lengths.max(), "--data.gym.max_episode_steps")
    results = (returns, lengths, success, success_once)
    return Episodes(*(torch.tensor(values[: len(seeds)], dtype=torch.float32) for values in results))


def refuse_endless(envs: Environments, length: int, option: str) -> None:
    """Call it on every step of an episode that must end. `option` is the one that sets a limit."""
    if envs.time_limit:
        return
    if length == LONG_EPISODE:
        warnings.warn(
            f"An episode of {envs.name} has not ended in {LONG_EPISODE:,} steps, and it has no time limit "
            f"that can be seen. If it does not end by itself, give it one with {option}.",
            stacklevel=2,
        )
    if length > LONGEST_EPISODE:
        raise UsageError(
            f"An episode of {envs.name} has not ended in {LONGEST_EPISODE:,} steps. "
            f"Give it a limit with {option}."
        )
