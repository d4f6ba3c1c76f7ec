"""Stepping a vector environment, whatever its autoreset mode."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from gymnasium.vector import AutoresetMode

from lightning_sac.core.observations import Arrays, as_array, flatten
from lightning_sac.envs.interventions import overrides
from lightning_sac.envs.make import EnvSource, make_vector
from lightning_sac.envs.settings import GymSettings
from lightning_sac.envs.spaces import action_box, describe_space
from lightning_sac.errors import EnvironmentFailure, UsageError, require

SUCCESS_KEYS = ("is_success", "success", "succeed")


class EnvStep(NamedTuple):
    """One step of every environment, `[N, ...]` each.

    Attributes:
        next_observation: What the action led to: an episode's last observation, never the next one's first.
        valid: False where the environment only reset, which is no transition.
        success: What an episode reported as it ended, else NaN.
        observation: What to act on next.
        first: Where `observation` begins an episode.
        overrides: The action that was taken in each environment where a person intervened.
        extras: The `info` keys that were asked for.
    """

    next_observation: Arrays
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    valid: np.ndarray
    success: np.ndarray
    observation: Arrays
    first: np.ndarray
    overrides: dict[int, np.ndarray]
    extras: Arrays


class Environments:
    """Gives flat dicts of fresh arrays, and raises as soon as one holds a value that is not finite."""

    def __init__(
        self, source: EnvSource, count: int, settings: GymSettings, training: bool, extras: Sequence[str] = ()
    ) -> None:
        self.extras = extras
        self.name = source if isinstance(source, str) else getattr(source, "__name__", "from the callable")
        self.env, self.original = make_vector(source, count, settings, training)
        self.count = self.env.num_envs
        self._ours = self.env is not self.original
        space = self.original.observation_space if self._ours else self.env.single_observation_space
        leaves = describe_space(space, settings.max_points)
        self.features = {key: feature for key, (feature, _) in leaves.items()}
        self.dtypes = {key: dtype for key, (_, dtype) in leaves.items()}
        self.action_space = action_box(self.env.single_action_space)
        clouds = any(feature.kind == "points" for feature in self.features.values())
        require(
            self._ours or not clouds, "With Sequence or Graph spaces, give one environment and set num_envs."
        )
        # Gymnasium's vector environments share their metadata dict with the class of their members.
        declared = self.env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        self._mode = AutoresetMode(getattr(self.env.unwrapped, "autoreset_mode", declared))
        self._resetting = np.zeros(self.count, bool)
        self._steps = 0

    def reset(self, seed: int) -> Arrays:
        """Environment i gets the seed `seed + i`."""
        self._resetting = np.zeros(self.count, bool)
        with self._failures():
            return self._checked(self._arrays(self.env.reset(seed=seed)[0]))

    def step(self, actions: np.ndarray) -> EnvStep:
        self._steps += 1
        with self._failures():
            raw, reward, terminated, truncated, info = self.env.step(actions.copy())
            observation = outcome = self._arrays(raw)
            terminated, truncated = as_array(terminated).astype(bool), as_array(truncated).astype(bool)
            taken = overrides(info, self.action_space.shape)
            valid, first = ~self._resetting, terminated | truncated
            extras = {name: _info_column(info, name, valid) for name in self.extras if valid.any()}
            success = np.full(self.count, np.nan)
            if (done := first).any():
                success = np.where(done, _success(info.get("final_info", info)), np.nan)
            if self._mode is AutoresetMode.NEXT_STEP:
                first, self._resetting = self._resetting, done & valid
            elif done.any() and self._mode is AutoresetMode.SAME_STEP:
                outcome = {key: array.copy() for key, array in observation.items()}
                for env in np.flatnonzero(done):
                    for key, array in flatten(info["final_obs"][env], self.features).items():
                        outcome[key][env] = array
            elif done.any():
                observation = self._arrays(self.env.reset(options={"reset_mask": done})[0])
        reward = as_array(reward).astype(np.float64)
        self._checked(outcome | {"the reward": reward} | {f"info[{n!r}]": a for n, a in extras.items()})
        if outcome is not observation:
            self._checked(observation)
        return EnvStep(
            outcome, reward, terminated, truncated, valid, success, observation, first, taken, extras
        )

    def close(self) -> None:
        self.env.close()

    def _arrays(self, raw: Any) -> Arrays:
        flat = raw if self._ours else flatten(raw, self.features)
        return {key: array.copy() for key, array in flat.items()}

    def _checked(self, arrays: Arrays) -> Arrays:
        for key, array in arrays.items():
            if array.dtype.kind == "f" and not np.isfinite(array).all():
                env = np.argwhere(~np.isfinite(array))[0, 0]
                raise EnvironmentFailure(
                    f"Environment {env} of {self.name} gave NaN or infinity in {key} at step {self._steps}. "
                    "That step was not stored. Check the simulator's stability and its action bounds."
                )
        return arrays

    @contextmanager
    def _failures(self) -> Iterator[None]:
        try:
            yield
        except (UsageError, EnvironmentFailure):
            raise
        except Exception as error:
            raise EnvironmentFailure(
                f"The environment {self.name} failed at step {self._steps}: {type(error).__name__}: {error}"
            ) from error


def _info_column(info: dict[str, Any], name: str, valid: np.ndarray) -> np.ndarray:
    """`[N, ...]`. An environment whose episode ended may have been reset, and then its final info counts."""
    ended, values = info.get("_final_info", np.zeros_like(valid)), {}
    for env in np.flatnonzero(valid):
        own = info["final_info"] if ended[env] else info
        require(
            name in own and own.get(f"_{name}", valid)[env],
            f"extras asks for info[{name!r}], which the environment did not give. Report it on every step.",
        )
        values[env] = as_array(own[name][env]).astype(float)
    unused = np.zeros_like(next(iter(values.values())))
    return np.stack([values.get(env, unused) for env in np.arange(len(valid))])


def _success(info: dict[str, Any]) -> Any:
    key = next((key for key in SUCCESS_KEYS if key in info), None)
    if key is None:
        return np.nan
    return np.where(as_array(info.get(f"_{key}", True)), as_array(info[key]).astype(float), np.nan)
