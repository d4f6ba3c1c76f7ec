"""A model of a plant as a batched environment."""

from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from numpy import ndarray

from lightning_sac.core.spec import DataSpec
from lightning_sac.extensions.plant.data.logs import EPISODE, LONGEST_WINDOW
from lightning_sac.extensions.plant.data.models import MEMBERS
from lightning_sac.extensions.plant.data.plant import Plant

NEARBY = 2000


class PlantEnv(VectorEnv[Any, Any, Any]):
    """Each episode follows one stretch of the logs, with one member of the ensemble.

    In training, the set-points change as in another stretch nearby. Else a policy would learn by heart when
    the next change comes. Where the members disagree, the episode is cut, and its last reward is at most the
    worst of the logs. `info` has the extras, and `disagreed`.

    Attributes:
        rows: Where in the logs each environment is.
    """

    metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}  # noqa: RUF012

    def __init__(self, plant: Plant, spec: DataSpec, num_envs: int, held_out: bool = False) -> None:
        self.plant, self.num_envs, self.held_out, logs = plant, num_envs, held_out, plant.logs
        ((self.key, feature),) = spec.unstacked().items()
        self.single_observation_space = spaces.Dict({self.key: spaces.Box(-np.inf, np.inf, feature.shape)})
        bounds = np.array([spec.action_low, spec.action_high], np.float32).reshape(2, *spec.action_shape)
        self.single_action_space = spaces.Box(*bounds)
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        # Half of the rows that it may start from have a whole episode ahead.
        self.max_episode_length = int(min(EPISODE, np.median(logs.ahead[logs.rows(held_out=held_out)])))
        starts = logs.rows(self.max_episode_length)
        self.starts = starts[logs.held_out[starts] == held_out]
        self.rows, self._shift, self._members, self._left = np.zeros((4, num_envs), np.int64)
        self._states, self._actions = logs.window(self.rows + LONGEST_WINDOW)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        """`options` may give the `rows` to start from."""
        super().reset(seed=seed)
        self._begin(np.arange(self.num_envs), (options or {}).get("rows"))
        if not self.held_out and not options:  # So that the episodes do not all end together.
            self._left = self.np_random.integers(1, self._left + 1)
        return self._observe(), {}

    def step(self, actions: ndarray) -> tuple[Any, ...]:
        self._actions = _pushed(self._actions, actions.reshape(self.num_envs, -1))
        states, outcomes, agreed = self.plant.step(
            self.rows, self.rows + self._shift, self._members, self._states, self._actions
        )
        self._states, self.rows, self._left = _pushed(self._states, states), self.rows + 1, self._left - 1
        reward, ended = outcomes.pop(None), ~agreed | (self._left == 0)
        reward = np.where(agreed, reward, np.minimum(reward, self.plant.outcomes[None].low))
        info: dict[Any, Any] = outcomes | {"disagreed": ~agreed, "final_obs": self._observe()}
        if self.held_out:  # A score must not gain by an early end.
            reward = np.where(agreed, reward, reward * (self._left + 1))
        self._begin(np.flatnonzero(ended))
        return self._observe(), reward, np.zeros_like(ended), ended, info

    def _begin(self, envs: ndarray, rows: ndarray | None = None) -> None:
        logs, rng = self.plant.logs, self.np_random
        self._shift[envs] = 0
        if rows is None:
            places = rng.integers(len(self.starts), size=len(envs))
            rows = self.starts[places]
            if not self.held_out:
                others = abs(places + rng.integers(-NEARBY, NEARBY, len(envs))) % len(self.starts)
                self._shift[envs] = self.starts[others] - rows
        self.rows[envs] = rows
        self._members[envs], self._left[envs] = rng.integers(MEMBERS, size=len(envs)), self.max_episode_length
        self._states[envs], self._actions[envs] = logs.window(rows)[0], logs.window(rows - 1)[1]

    def _observe(self) -> dict[str, ndarray]:
        return {self.key: self._states[:, -1].astype(np.float32)}


def _pushed(window: ndarray, newest: ndarray) -> ndarray:
    return np.concatenate([window[:, 1:], newest[:, None]], axis=1)
