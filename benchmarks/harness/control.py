"""dm_control's tasks through EnvPool, as single Gymnasium environments."""

from typing import Any

import gymnasium as gym
import numpy as np

REPEAT = 2
"""Published scores repeat each action twice, and count both steps."""


class Control(gym.Env):
    """The keys of the observation are joined. An episode has 500 actions, and never terminates."""

    def __init__(self, task: str) -> None:
        self.task = task
        self._pool = self._open(0)
        size = sum(gym.spaces.flatdim(space) for space in self._pool.observation_space.values())
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (size,), np.float32)
        actions = self._pool.action_space
        self.action_space = gym.spaces.Box(actions.low.astype(np.float32), actions.high.astype(np.float32))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        if seed is not None:  # A pool takes its seed only as it is made.
            self._pool = self._open(seed)
        return joined(self._pool.reset()[0]), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        total = 0.0
        for _ in range(REPEAT):
            observation, reward, _, _, _ = self._pool.step(action[None].astype(np.float64))
            total += float(reward[0])
        return joined(observation), total, False, False, {}

    def _open(self, seed: int) -> Any:
        import envpool

        return envpool.make_gymnasium(self.task, num_envs=1, num_threads=1, seed=seed)


def joined(observation: dict[str, np.ndarray]) -> np.ndarray:
    return np.concatenate([part.ravel() for part in observation.values()], dtype=np.float32)


def register(name: str) -> None:
    """After this, `gym.make("dm_control/FishSwim-v1")` works."""
    if name.startswith("dm_control/") and name not in gym.registry:
        task = name.removeprefix("dm_control/")
        gym.register(name, Control, max_episode_steps=1000 // REPEAT, kwargs={"task": task})
