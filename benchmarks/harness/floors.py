"""Two tasks on which a policy from logs easily falls below whoever made them."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

from harness.logs import record_episode
from lightning_sac import ReplayBuffer

Actor = Callable[[np.ndarray], Any]


class Tank(gym.Env):
    """A heated tank, in steps of a minute, for 12 hours. The heater acts after a dead time.

    An observation is the temperature, the set point and the inlet's temperature. The flow through the tank
    drifts, and is not measured. The cost is the squared distance from the set point.
    """

    observation_space = gym.spaces.Box(-np.inf, np.inf, (3,), np.float32)
    action_space = gym.spaces.Box(0, 100, (1,), np.float32)
    MINUTES, DEAD_TIME = 720, 2

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.target, self.inlet, self.flow = self.np_random.uniform([45, 12, 0.85], [65, 22, 1.15])
        self.temperature, self.minute, self.waiting = self.target, 0, [50.0] * self.DEAD_TIME
        return self._observe(), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        rng, self.minute = self.np_random, self.minute + 1
        self.waiting.append(float(action[0]))
        self.temperature += (0.8 * self.waiting.pop(0) - self.flow * (self.temperature - self.inlet)) / 20
        self.flow += (1 - self.flow) / 200 + 0.01 * rng.normal()
        self.inlet += (17 - self.inlet) / 500 + 0.15 * rng.normal()
        cost = (self.temperature - self.target) ** 2
        if rng.random() < 1 / 180:
            self.target = rng.uniform(45, 65)
        return self._observe(), -cost, False, self.minute == self.MINUTES, {}

    def _observe(self) -> np.ndarray:
        return np.float32([self.temperature + 0.05 * self.np_random.normal(), self.target, self.inlet])


def pi_controller(_: np.random.Generator, gain: float = 4.0, integral_time: float = 20.0) -> Actor:
    """For one episode. Its integral is in no observation."""
    integral = 50.0

    def act(observation: np.ndarray) -> list[float]:
        nonlocal integral
        error = float(observation[1] - observation[0])
        integral = min(max(integral + gain * error / integral_time, 0), 100)
        return [min(max(gain * error + integral, 0), 100)]

    return act


class Obstacle(gym.Env):
    """A point is to get from below a disc to above it. Arriving pays 1, and touching the disc ends it."""

    observation_space = gym.spaces.Box(-2, 2, (2,), np.float32)
    action_space = gym.spaces.Box(-1, 1, (2,), np.float32)
    GOAL, RADIUS, SPEED, STEPS = np.array([0.0, 1.0]), 0.35, 0.08, 60

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.place, self.steps = self.np_random.uniform([-0.1, -0.8], [0.1, -0.6]), 0
        return np.float32(self.place), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        self.place, self.steps = self.place + self.SPEED * action, self.steps + 1
        arrived = np.linalg.norm(self.place - self.GOAL) < 0.1
        ended = arrived or np.linalg.norm(self.place) < self.RADIUS
        return np.float32(self.place), float(arrived), bool(ended), self.steps == self.STEPS, {}


def either_way(rng: np.random.Generator, tremor: float = 0.1, steadiness: float = 0.0) -> Actor:
    """For one episode: it picks a side, wherever it starts. `steadiness` correlates its errors in time."""
    side, error = rng.choice([-1, 1]), rng.normal(0, tremor, 2)

    def act(place: np.ndarray) -> np.ndarray:
        error[:] = steadiness * error + (1 - steadiness**2) ** 0.5 * rng.normal(0, tremor, 2)
        turns = [[0.65 * side, -0.2], [0.6 * side, 0.4], Obstacle.GOAL]
        heading = turns[int(np.searchsorted([-0.3, 0.3], place[1]))] - place
        return (0.8 * heading / np.linalg.norm(heading) + error).clip(-1, 1)

    return act


def logs_of(
    env: gym.Env, maker: Callable[[np.random.Generator], Actor], episodes: int, seed: int
) -> ReplayBuffer:
    buffer, rng = ReplayBuffer(100_000), np.random.default_rng(seed)
    for _ in range(episodes):
        record_episode(env, maker(rng), buffer, int(rng.integers(10**6)))
    return buffer
