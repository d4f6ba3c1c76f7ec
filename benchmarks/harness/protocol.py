"""One run of the learning benchmark: its clock, its evaluations and its end."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np

from harness.scores import time_to_target
from harness.training import Act, train
from harness.worker import launched

EVERY = 10
"""Seconds between evaluations."""
EPISODES, FIRST_SEED = 5, 10_000

Point = tuple[float, int, float]
"""Seconds, environment steps and the mean return."""


@dataclass(frozen=True)
class Budget:
    """A run takes `seconds`, and goes on up to `longest` while it has not sustained `target`.

    With `steps`, it takes so many environment steps instead.
    """

    seconds: float
    target: float = math.inf
    longest: float = 0.0
    steps: int | None = None

    def is_spent(self, curve: list[Point]) -> bool:
        if not curve:
            return False
        seconds, steps, returns = zip(*curve, strict=True)
        if self.steps:
            return steps[-1] >= self.steps
        reached = time_to_target(seconds, returns, self.target) is not None
        return seconds[-1] >= self.seconds and (reached or seconds[-1] >= self.longest)


class Judge:
    """Scores the policy every `EVERY` seconds, off the clock, and says when the run is over."""

    def __init__(
        self,
        score: Callable[[Act], float],
        budget: Budget,
        start: float,
        now: Callable[[], float] = time.time,
    ) -> None:
        self.score, self.budget, self.start, self.now = score, budget, start, now
        self.curve: list[Point] = []

    def goes_on(self, steps: int, act: Act) -> bool:
        seconds, due = self.now() - self.start, EVERY * (len(self.curve) + 1)
        is_last = steps >= (self.budget.steps or math.inf)
        if seconds < due and not is_last:
            return True
        score = round(self.score(act), 2)
        # Starting up or compiling can span several marks. The policy was at most one update older then.
        marks = [round(seconds, 1)] if is_last else range(due, int(seconds) + 1, EVERY)
        for mark in marks:
            self.curve.append((mark, steps, score))
            if self.budget.is_spent(self.curve):
                return False
        self.start = self.now() - seconds
        return True


def mean_return(act: Act, envs: list[gym.Env], first_seed: int = FIRST_SEED) -> float:
    """One episode in each. The policy always gets a full batch, or JAX would compile it for every size."""
    observations = np.stack([env.reset(seed=first_seed + i)[0] for i, env in enumerate(envs)])
    total, playing = 0.0, set(range(len(envs)))
    while playing:
        actions = act(observations)
        for i in sorted(playing):
            observations[i], reward, terminated, truncated, _ = envs[i].step(actions[i])
            total += float(reward)
            if terminated or truncated:
                playing.remove(i)
    return total / len(envs)


def run(learner: dict[str, Any], env: str, seed: int, budget: dict[str, Any]) -> list[Point]:
    """The curve of one run."""
    envs: list[gym.Env] = []

    def score(act: Act) -> float:
        if not envs:  # Made here, they are made off the clock.
            envs.extend(gym.make(env) for _ in range(EPISODES))
        return mean_return(act, envs)

    if learner["library"] == "random":
        space, rng = gym.make(env).action_space, np.random.default_rng(seed)

        def act(observations: np.ndarray) -> np.ndarray:
            return rng.uniform(space.low, space.high, (len(observations), *space.shape)).astype(space.dtype)

        marks = range(EVERY, math.ceil(budget["seconds"]) + EVERY, EVERY)
        return [(mark, 0, round(score(act), 2)) for mark in marks]
    judge = Judge(score, Budget(**budget), launched())
    train(learner, env, seed, judge.goes_on)
    return judge.curve
