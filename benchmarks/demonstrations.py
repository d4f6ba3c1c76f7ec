"""MountainCarContinuous-v0 for 20,000 steps with the `rlpd` preset, with 10 demonstrations and without.

    python benchmarks/demonstrations.py

The script pushes at full force along the velocity. Each validation is appended to results/demonstrations.csv.
"""

import argparse
import itertools
from pathlib import Path

import gymnasium as gym
import lightning
import numpy as np
import torch
from harness.records import RESULTS
from scoring import VALIDATING, Curve, preset

from lightning_sac import SAC, ReplayBuffer, ReplayDataModule

ENV, STEPS = "MountainCarContinuous-v0", 20_000


def scripted(episodes: int, seed: int) -> ReplayBuffer:
    env, buffer = gym.make(ENV), ReplayBuffer(1000 * episodes)
    for episode in range(episodes):
        observation, done = env.reset(seed=1000 * seed + episode)[0], False
        while not done:
            action = np.float32([1 if observation[1] >= 0 else -1])
            following, reward, terminated, truncated, _ = env.step(action)
            buffer.add(observation, action, reward, following, terminated, truncated)
            observation, done = following, terminated or truncated
    print(f"The demonstrations' mean return is {buffer.recording().episode_returns().mean():.1f}.")
    return buffer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--demonstrations", nargs="+", type=int, default=[10, 0])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--config", default="rlpd")
    parser.add_argument("--output", type=Path, default=RESULTS / "demonstrations.csv")
    options = parser.parse_args()
    torch.set_num_threads(1)
    config = preset(options.config)
    for count, seed in itertools.product(options.demonstrations, options.seeds):
        lightning.seed_everything(seed, verbose=False)
        dataset = scripted(count, seed) if count else None
        data = ReplayDataModule(dataset, ENV, max_env_steps=STEPS, **config["data"])
        curve = Curve(options.output, {"demonstrations": count, "seed": seed})
        lightning.Trainer(callbacks=curve, **VALIDATING).fit(SAC(**config["model"]), datamodule=data)


if __name__ == "__main__":
    main()
