"""Learning from logs and demonstrations. Each run has one thread.

    python benchmarks/offline.py logs FOLDER      # first put d3rlpy's two Pendulum files there
    python benchmarks/offline.py compare FOLDER --d3rlpy-python PATH
    python benchmarks/offline.py online FOLDER

A run that is in the part's file in results/ is not made again: to measure anew, delete the file or give
another `--output`.
"""

import statistics
import tempfile
import time
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import lightning
import numpy as np
import torch
from harness.command import SEEDS, Bench, main
from harness.fitting import QUIET, VALIDATING, Curve, curve_ends, score
from harness.learners import config
from harness.protocol import mean_return
from harness.records import Rows, every_row, grouped, table
from harness.training import Act

from lightning_sac import SAC, Policy, ReplayBuffer, ReplayDataModule, cli
from lightning_sac.training.loaders import FIRST_SEED


class Logs(NamedTuple):
    file: str
    env: str
    seconds: float
    """The CPU time of a run."""
    episodes: int
    """Those of a test."""


SETS = {
    "pendulum-random": Logs("pendulum_random_v1.1.0.h5", "Pendulum-v1", 30, 100),
    "pendulum-replay": Logs("pendulum_v1.1.0.h5", "Pendulum-v1", 30, 100),
    "halfcheetah": Logs("HalfCheetah-v5.h5", "HalfCheetah-v5", 90, 10),
    "hopper": Logs("Hopper-v5.h5", "Hopper-v5", 90, 20),
}
HALF_AN_EXPERT = {"halfcheetah": 5000, "hopper": 1700}
OURS, PEERS = {"default": {}, "plain": {"offline": {"cloning": 0}}}, ("td3+bc", "iql")
CAR = "MountainCarContinuous-v0"


def logs(bench: Bench, folder: Path, sets: Sequence[str] = (*SETS, "demonstrations")) -> None:
    """Make the MuJoCo logs that `folder` lacks, and record the mean return in each data set.

    A policy is trained until its first validation with half an expert's return, and kept as ENV.ckpt. It then
    samples its actions for 100,000 steps.
    """
    for name in sets:
        if name in HALF_AN_EXPERT and not (folder / SETS[name].file).exists():
            bench.call(collect_half_trained, {"name": name, "folder": folder})
        bench.run({"set": name}, return_in_logs, {"name": name, "folder": folder})


def collect_half_trained(name: str, folder: str) -> None:
    lightning.seed_everything(0)
    trainer = lightning.Trainer(callbacks=Curve(HALF_AN_EXPERT[name]), **VALIDATING)
    trainer.fit(SAC(), datamodule=ReplayDataModule(env=SETS[name].env, eval_episodes=5))
    trainer.save_checkpoint(policy := f"{folder}/{SETS[name].env}.ckpt", weights_only=True)
    cli.main(["collect", f"{folder}/{SETS[name].file}", f"--ckpt_path={policy}", "--steps=100000"])


def return_in_logs(name: str, folder: str) -> dict[str, Any]:
    buffer = scripted(10, 0) if name == "demonstrations" else ReplayBuffer.load(Path(folder, SETS[name].file))
    returns = buffer.recording().episode_returns()
    return {"episodes": len(returns), "return": round(float(returns.mean()), 1)}


def compare(
    bench: Bench,
    folder: Path,
    learners: Sequence[str] = (*OURS, *PEERS),
    sets: Sequence[str] = tuple(SETS),
    seeds: Sequence[int] = SEEDS,
    seconds: float | None = None,
    d3rlpy_python: str = "python",
) -> None:
    """Our default beside plain SAC and d3rlpy, on the same data and CPU time. It tests the last weights.

    A learner can also be a preset, or `collector`: the half-trained policy without its noise. Our default's
    checkpoints stay in `folder`, for the part `online`. d3rlpy pins Gymnasium, so it needs its own Python.
    """
    for name, learner, seed in product(sets, learners, seeds):
        labels = {"set": name, "learner": learner, "seed": seed}
        job = {"learner": learner, "seed": seed, "seconds": seconds or SETS[name].seconds}
        if learner == "collector":
            bench.run(labels, score_collector, {"name": name, "folder": folder})
        elif learner not in PEERS:
            bench.run(labels, fit_logs, job | {"name": name, "folder": folder})
        elif not bench.has(labels):
            with tempfile.TemporaryDirectory() as shared:
                job |= {"arrays": f"{shared}/data.npz", "output": f"{shared}/policy.pt"}
                write_arrays(folder / SETS[name].file, SETS[name].env, job["arrays"])
                updates = bench.call("harness.d3rlpy_peer:fit", job, python=d3rlpy_python)
                bench.run(labels | {"updates": updates}, score_peer, {"name": name, "path": job["output"]})


class CpuLimit(lightning.Callback):
    """Stops after so many CPU seconds from the start of training."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds

    def on_train_start(self, *_: Any) -> None:
        self.end = time.process_time() + self.seconds

    def on_train_batch_end(self, trainer: lightning.Trainer, *_: Any) -> None:
        trainer.should_stop |= time.process_time() >= self.end


def fit_logs(learner: str, seed: int, seconds: float, name: str, folder: str) -> dict[str, Any]:
    settings = OURS[learner] if learner in OURS else config(learner)["model"]
    path, env = Path(folder, SETS[name].file), SETS[name].env
    # Neither side's start-up is counted, so the kernels compile first.
    lightning.Trainer(max_steps=4, **QUIET).fit(SAC(**settings), datamodule=ReplayDataModule(path))
    lightning.seed_everything(seed)
    model, trainer = SAC(**settings), lightning.Trainer(callbacks=CpuLimit(seconds), max_epochs=-1, **QUIET)
    trainer.fit(model, datamodule=ReplayDataModule(path, eval_env=env))
    if learner == "default":
        trainer.save_checkpoint(Path(folder, f"{name}-{seed}.ckpt"), weights_only=False)
    return {"updates": trainer.global_step} | tested(model.to_policy(), name)


def write_arrays(source: Path, env: str, path: str) -> None:
    rows, space = ReplayBuffer.load(source).recording(), gym.make(env).action_space
    last = np.isin(np.arange(rows.num_rows), rows.episode_bounds()[1:] - 1)
    np.savez(
        path,
        observations=rows.observations["observation"][: rows.num_rows].astype(np.float32),
        actions=rows.actions,
        rewards=rows.rewards.astype(np.float32),
        terminals=rows.terminated,
        timeouts=last & ~rows.terminated,
        low=space.low,
        high=space.high,
    )


def score_peer(name: str, path: str) -> dict[str, float]:
    policy = torch.jit.load(path)
    return tested(lambda observation: policy(torch.from_numpy(observation).float()).detach().numpy(), name)


def score_collector(name: str, folder: str) -> dict[str, float]:
    return {"updates": 0} | tested(Policy.load(Path(folder, f"{SETS[name].env}.ckpt")), name)


def tested(act: Act, name: str) -> dict[str, float]:
    envs = [gym.make(SETS[name].env) for _ in range(SETS[name].episodes)]
    return {"return": round(mean_return(act, envs, FIRST_SEED["test"]), 1)}


def over_seeds(rows: Rows) -> str:
    """The columns before `seed` name a line of the table."""
    labels, lines = list(rows[0])[: list(rows[0]).index("seed")], []
    for key, group in sorted(grouped(rows, *labels).items()):
        returns = [float(row["return"]) for row in sorted(group, key=lambda row: int(row["seed"]))]
        lines.append([*key, f"{statistics.mean(returns):,.0f}", "; ".join(f"{r:,.0f}" for r in returns)])
    return table([*labels, "Mean return", "Each seed"], lines)


def online(bench: Bench, folder: Path, steps: int = 60_000, seeds: Sequence[int] = SEEDS) -> None:
    """HalfCheetah-v5 online, from the checkpoints that `compare` left. No setting changes but `env`."""
    for seed in seeds:
        bench.run({"seed": seed}, go_online, {"folder": folder, "steps": steps, "seed": seed})


def go_online(folder: str, steps: int, seed: int) -> list[dict[str, Any]]:
    lightning.seed_everything(seed)
    file, env, *_ = SETS["halfcheetah"]
    path, curve = Path(folder, f"halfcheetah-{seed}.ckpt"), Curve()
    data = ReplayDataModule(Path(folder, file), env, max_env_steps=steps, eval_episodes=5)
    lightning.Trainer(callbacks=curve, **VALIDATING).validate(SAC(), data, path, verbose=False)
    lightning.Trainer(callbacks=curve, **VALIDATING).fit(SAC(), datamodule=data, ckpt_path=path)
    return curve.rows


def demonstrations(
    bench: Bench, counts: Sequence[int] = (10, 0), steps: int = 20_000, seeds: Sequence[int] = SEEDS
) -> None:
    """MountainCarContinuous-v0 with the `rlpd` preset, with scripted demonstrations and without."""
    for count, seed in product(counts, seeds):
        job = {"episodes": count, "steps": steps, "seed": seed}
        bench.run({"demonstrations": count, "seed": seed}, fit_with_demonstrations, job)


def scripted(episodes: int, seed: int) -> ReplayBuffer:
    """The script pushes at full force along the velocity."""
    env, buffer = gym.make(CAR), ReplayBuffer(1000 * episodes)
    for episode in range(episodes):
        observation, done = env.reset(seed=1000 * seed + episode)[0], False
        while not done:
            action = np.float32([1 if observation[1] >= 0 else -1])
            following, reward, terminated, truncated, _ = env.step(action)
            buffer.add(observation, action, reward, following, terminated, truncated)
            observation, done = following, terminated or truncated
    return buffer


def fit_with_demonstrations(episodes: int, steps: int, seed: int) -> list[dict[str, Any]]:
    lightning.seed_everything(seed)
    preset, curve, dataset = config("rlpd"), Curve(), scripted(episodes, seed) if episodes else None
    data = ReplayDataModule(dataset, CAR, max_env_steps=steps, **preset["data"])
    lightning.Trainer(callbacks=curve, **VALIDATING).fit(SAC(**preset["model"]), datamodule=data)
    return curve.rows


def federated(
    bench: Bench, dataset: Path, clients: int = 4, updates: int = 4000, seeds: Sequence[int] = SEEDS
) -> None:
    """Federated, pooled and each-client-alone training on Pendulum logs that are partitioned by return.

    The last client has only episodes that began near the top. Every model gets the same number of updates and
    is scored on the same 100 episodes. Federated training uses the preset `federated` with one rank a client,
    and the others the default networks. All are plain SAC, without cloning.
    """
    alone = [f"client {client}" for client in range(clients)]
    for seed, method in product(seeds, ["federated", "federated with batch norm", "pooled", *alone]):
        labels = {"method": method, "seed": seed}
        job = labels | {"dataset": dataset, "clients": clients, "updates": updates}
        bench.run(labels, fit_clients, job, all_cores=True)


def fit_clients(method: str, seed: int, dataset: str, clients: int, updates: int) -> dict[str, float]:
    cli.main(["partition", dataset, "splits", f"--clients={clients}", "--skew=return"])
    lightning.seed_everything(seed)
    settings: dict[str, Any] = {}
    ranks: dict[str, Any] = {}
    if method.startswith("federated"):
        preset = config("federated")["model"]
        settings = preset if method == "federated" else {"federation": preset["federation"]}
        ranks = {"devices": clients, "strategy": "ddp_fork"}
    chosen = [int(method.removeprefix("client "))] if method.startswith("client") else None
    model = SAC(**settings, offline={"cloning": 0})
    data = ReplayDataModule(dataset, index_dir="splits", clients=chosen)
    lightning.Trainer(max_steps=updates, **QUIET, **ranks).fit(model, datamodule=data)
    return {"return": score(model, "Pendulum-v1", 100)}


if __name__ == "__main__":
    parts = {
        logs: every_row,
        compare: over_seeds,
        online: curve_ends,
        demonstrations: curve_ends,
        federated: over_seeds,
    }
    main(__doc__, parts, resumes=True)
