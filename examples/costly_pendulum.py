"""Pendulum with a zone to keep out of, learned by lagrangian.py. It must balance at a slant."""

import sys
from typing import Any

import gymnasium as gym
import lightning
import numpy as np
from gymnasium.envs.classic_control import PendulumEnv

from examples.lagrangian import Lagrangian
from lightning_sac import ReplayDataModule


class CostlyPendulum(PendulumEnv):
    """A step within 0.2 radians of the top costs 1."""

    def step(self, action: np.ndarray) -> tuple[Any, ...]:
        observation, *outcome, info = super().step(action)
        return observation, *outcome, info | {"cost": float(observation[0] > np.cos(0.2))}


def main(steps: int = 12_000, seed: int = 0, cost_limit: float = 0.1) -> dict[str, float]:
    lightning.seed_everything(seed)
    model = Lagrangian(cost_limit)
    data = ReplayDataModule(env=CostlyPendulum, gym={"max_episode_steps": 200}, extras=["cost"])
    trainer = lightning.Trainer(max_steps=steps)
    trainer.fit(model, datamodule=data)

    policy, env, costs = model.to_policy(), gym.wrappers.TimeLimit(CostlyPendulum(), 200), []
    for episode in range(10):
        (observation, _), truncated = env.reset(seed=episode), False
        while not truncated:
            observation, _, _, truncated, info = env.step(policy(observation))
            costs.append(info["cost"])
    print(f"The mean cost is {np.mean(costs):.3f}, and its limit {cost_limit}.")
    return trainer.test(model, datamodule=data)[0] | {"cost": float(np.mean(costs))}


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
