"""Fleets of drones, and their logs."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import pandas as pd

import lightning_sac.envs.tasks  # noqa: F401  (registers the drone)
from harness.protocol import mean_return
from harness.training import Act
from lightning_sac.training.loaders import FIRST_SEED

DRONE, MASSES, EPISODES = "LightningSAC/Drone-v0", (0.5, 0.8, 1.25, 2.0), 50
BOUNDS = {"action_low": [0, -1], "action_high": [1, 1]}
NOISE = 0.02, 0.04


def pilot(observation: np.ndarray, mass: float) -> np.ndarray:
    """A slow controller that knows the mass."""
    x, z, tilt, x_rate, z_rate, tilt_rate = observation.T
    thrust, wanted_tilt = 0.4 - 0.04 * z - 0.05 * z_rate, -0.08 * x - 0.1 * x_rate
    return mass * np.stack([thrust, 0.8 * (wanted_tilt - tilt) - 0.15 * tilt_rate], -1)


def flights(mass: float, count: int, seed: int) -> pd.DataFrame:
    """The pilot's, with noise on its actions."""
    env, rng, rows = gym.make(DRONE, mass=mass), np.random.default_rng(seed), []
    for episode in range(count):
        observation, done = env.reset(seed=int(rng.integers(10**6)))[0], False
        while not done:
            action = np.clip(pilot(observation, mass) + mass * rng.normal(0, NOISE), *BOUNDS.values())
            following, reward, terminated, truncated, _ = env.step(action)
            rows.append([episode, *observation, *action, reward, terminated, truncated])
            observation, done = following, terminated or truncated
    observations = [f"obs_{number}" for number in range(6)]
    names = ["episode", *observations, "action_0", "action_1", "reward", "terminated", "truncated"]
    return pd.DataFrame(rows, columns=names)


def write_fleet(folder: Path, masses: list[float], count: int, seed: int) -> dict[str, Path]:
    folder.mkdir(parents=True, exist_ok=True)
    paths = {f"drone{number}": folder / f"drone{number}.csv" for number in range(len(masses))}
    for number, (path, mass) in enumerate(zip(paths.values(), masses, strict=True)):
        flights(mass, count, 10 * seed + number).to_csv(path, index=False)
    return paths


def flown(act: Act, mass: float) -> float:
    """The mean return."""
    return round(
        mean_return(act, [gym.make(DRONE, mass=mass) for _ in range(EPISODES)], FIRST_SEED["test"]), 1
    )
