"""Five kinds of logs from one training run, and plain behaviour cloning on them."""

import math
import time
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import lightning
import numpy as np
import torch
from torch import nn

from harness.fitting import VALIDATING, Curve
from harness.protocol import mean_return
from harness.training import Act
from lightning_sac import SAC, Policy, ReplayBuffer, ReplayDataModule
from lightning_sac.training.loaders import FIRST_SEED


class Task(NamedTuple):
    """`good` is the validation return at which training stops. A run on the logs has so many CPU `seconds`,
    and a test so many `episodes`.
    """

    good: float
    seconds: float
    episodes: int


TASKS = {
    "Pendulum-v1": Task(-200, 30, 50),
    "Hopper-v5": Task(1200, 30, 20),
    "HalfCheetah-v5": Task(4000, 30, 10),
    "Walker2d-v5": Task(1500, 30, 20),
}
KINDS, STEPS = ("deterministic", "noisy", "mixed", "replay", "random"), 20_000
NOISE = 0.2
"""The deviation of the noise on noisy logs, as a part of half the action's range."""


def train_good_policy(env: str, seed: int, folder: str) -> None:
    """Writes the policy as ENV.ckpt, and its replay buffer as logs."""
    lightning.seed_everything(seed)
    trainer = lightning.Trainer(callbacks=Curve(TASKS[env].good), **VALIDATING)
    trainer.fit(SAC(), datamodule=(data := ReplayDataModule(env=env, eval_episodes=5)))
    data.replay.save(Path(folder, f"{env}-replay.h5"))
    trainer.save_checkpoint(Path(folder, f"{env}.ckpt"), weights_only=True)


def make_logs(env: str, seed: int, folder: str) -> list[dict[str, Any]]:
    """Returns the size and the mean return of each kind."""
    if not Path(folder, f"{env}.ckpt").exists():
        train_good_policy(env, seed, folder)
    policy, task, rng = Policy.load(Path(folder, f"{env}.ckpt")), gym.make(env), np.random.default_rng(seed)
    low, high = task.action_space.low, task.action_space.high

    def noisy(observation: np.ndarray) -> np.ndarray:
        return np.clip(policy(observation) + rng.normal(0, NOISE * (high - low) / 2), low, high)

    def random(_: np.ndarray) -> np.ndarray:
        return rng.uniform(low, high)

    makers = {"deterministic": [policy], "noisy": [noisy], "mixed": [policy, random], "random": [random]}
    rows = []
    for kind in KINDS:
        if not (path := Path(folder, f"{env}-{kind}.h5")).exists():
            buffer = ReplayBuffer(STEPS)
            for act in makers[kind]:
                record(task, act, STEPS // len(makers[kind]), buffer, rng)
            buffer.save(path)
        table = ReplayBuffer.load(path).recording()
        rows.append(
            {"kind": kind, "steps": table.num_rows, "return": round(table.episode_returns().mean(), 1)}
        )
    return [*rows, {"kind": "its policy", "steps": 0} | tested(policy, env)]


def record(env: gym.Env, act: Act, steps: int, buffer: ReplayBuffer, rng: np.random.Generator) -> None:
    observation = None
    for step in range(steps):
        if observation is None:
            observation = env.reset(seed=int(rng.integers(10**6)))[0]
        action = np.float32(act(observation))
        following, reward, terminated, truncated, _ = env.step(action)
        buffer.add(observation, action, reward, following, terminated, truncated or step == steps - 1)
        observation = None if terminated or truncated else following


def record_episode(env: gym.Env, act: Act, buffer: ReplayBuffer, seed: int | None = None) -> None:
    observation, done = env.reset(seed=seed)[0], False
    while not done:
        action = np.float32(act(observation))
        following, reward, terminated, truncated, _ = env.step(action)
        buffer.add(observation, action, reward, following, terminated, truncated)
        observation, done = following, terminated or truncated


def tested(act: Act, env: str) -> dict[str, float]:
    envs = [gym.make(env) for _ in range(TASKS[env].episodes)]
    return {"return": round(mean_return(act, envs, FIRST_SEED["test"]), 1)}


def clone(env: str, path: str, seed: int, seconds: float) -> dict[str, Any]:
    """Least squares with two hidden layers of 256, and a rate that falls to 0 as the time runs out."""
    torch.manual_seed(seed)
    rows = ReplayBuffer.load(path).recording()
    states = torch.tensor(rows.observations["observation"][: rows.num_rows], dtype=torch.float32)
    mean, std, actions = states.mean(0), states.std(0) + 1e-6, torch.tensor(rows.actions)
    layers = nn.Linear(states.shape[1], 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU()
    network, states = nn.Sequential(*layers, nn.Linear(256, actions.shape[1])), (states - mean) / std
    optimizer = torch.optim.Adam(network.parameters(), fused=True)
    start, updates = time.process_time(), 0
    while (part := (time.process_time() - start) / seconds) < 1:
        optimizer.param_groups[0]["lr"] = 1e-3 * (1 + math.cos(math.pi * part)) / 2
        batch, updates = torch.randint(len(states), (256,)), updates + 1
        optimizer.zero_grad()
        nn.functional.mse_loss(network(states[batch]), actions[batch]).backward()
        optimizer.step()
    space = gym.make(env).action_space

    @torch.no_grad()
    def act(observation: np.ndarray) -> np.ndarray:
        return (
            network((torch.from_numpy(observation).float() - mean) / std).numpy().clip(space.low, space.high)
        )

    return {"updates": updates} | tested(act, env)
