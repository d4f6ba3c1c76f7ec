"""Offline learning beside plain SAC and d3rlpy, on the same data and CPU time, on one thread.

    python benchmarks/half_trained.py FOLDER      # and put d3rlpy's two Pendulum files there
    python benchmarks/offline.py FOLDER --d3rlpy-python PYTHON

Each result is appended to results/offline.csv. It is the score of the last weights on the test episodes.
Our default's checkpoints stay in FOLDER, for going_online.py.
"""

import argparse
import itertools
import os
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

import gymnasium as gym
import lightning
import numpy as np
import torch
from harness.records import QUIET, RESULTS, append
from scoring import CpuLimit, mean_return, preset

from lightning_sac import SAC, Policy, ReplayBuffer, ReplayDataModule

SETS = {  # The file, its environment, the CPU seconds of a run and the test episodes.
    "pendulum-random": ("pendulum_random_v1.1.0.h5", "Pendulum-v1", 30, 100),
    "pendulum-replay": ("pendulum_v1.1.0.h5", "Pendulum-v1", 30, 100),
    "halfcheetah": ("HalfCheetah-v5.h5", "HalfCheetah-v5", 90, 10),
    "hopper": ("Hopper-v5.h5", "Hopper-v5", 90, 20),
}
OURS = {"default": {}, "plain": {"offline": {"cloning": 0}}}
PEERS = ("td3+bc", "iql")
Act = Callable[[np.ndarray], np.ndarray]


def ours(learner: str, name: str, seed: int, options: argparse.Namespace) -> tuple[Act, int]:
    file, env, seconds, _ = SETS[name]
    config = {"model": OURS[learner]} if learner in OURS else preset(learner)
    lightning.seed_everything(seed, verbose=False)
    model = SAC(**config["model"])
    trainer = lightning.Trainer(callbacks=CpuLimit(seconds), max_epochs=-1, **QUIET)
    trainer.fit(model, datamodule=ReplayDataModule(options.folder / file, eval_env=env))
    if learner == "default":
        trainer.save_checkpoint(options.folder / f"{name}-{seed}.ckpt", weights_only=False)
    return model.to_policy(), trainer.global_step


def peer(learner: str, name: str, seed: int, options: argparse.Namespace) -> tuple[Act, int]:
    file, env, seconds, _ = SETS[name]
    rows, space = ReplayBuffer.load(options.folder / file).recording(), gym.make(env).action_space
    last = np.isin(np.arange(rows.num_rows), rows.episode_bounds()[1:] - 1)
    with tempfile.TemporaryDirectory() as folder:
        np.savez(
            arrays := f"{folder}/data.npz",
            observations=rows.observations["observation"][: rows.num_rows].astype(np.float32),
            actions=rows.actions,
            rewards=rows.rewards.astype(np.float32),
            terminals=rows.terminated,
            timeouts=last & ~rows.terminated,
            low=space.low,
            high=space.high,
        )
        script, output = Path(__file__).with_name("offline_peer.py"), f"{folder}/policy.pt"
        call = [options.d3rlpy_python, script, arrays, learner, str(seed), str(seconds), output]
        updates = int(subprocess.check_output(call, env=os.environ | {"OMP_NUM_THREADS": "1"}))
        policy = torch.jit.load(output)
    return lambda observation: policy(torch.from_numpy(observation).float()).detach().numpy(), updates


def collector(_: str, name: str, seed: int, options: argparse.Namespace) -> tuple[Act, int]:
    """The half-trained policy without its noise."""
    return Policy.load(options.folder / f"{SETS[name][1]}.ckpt"), 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--learners", nargs="+", default=[*OURS, *PEERS], help="or collector, or a preset")
    parser.add_argument("--sets", nargs="+", choices=SETS, default=list(SETS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--d3rlpy-python", default="python", help="d3rlpy pins gymnasium, so it lives apart")
    parser.add_argument("--output", type=Path, default=RESULTS / "offline.csv")
    options = parser.parse_args()
    torch.set_num_threads(1)
    for name, learner, seed in itertools.product(options.sets, options.learners, options.seeds):
        run = peer if learner in PEERS else collector if learner == "collector" else ours
        act, updates = run(learner, name, seed, options)
        score = mean_return(act, SETS[name][1], SETS[name][3])
        row = {"set": name, "learner": Path(learner).stem, "seed": seed, "updates": updates, "return": score}
        append(options.output, row)
        print(row, flush=True)


if __name__ == "__main__":
    main()
