"""Runs that are killed, and runs on several nodes. Both use only this machine's loopback interface.

python benchmarks/robustness.py kill [--kills 200]
python benchmarks/robustness.py nodes
"""

import signal
import subprocess
import sys
from itertools import product
from pathlib import Path

from harness.command import Bench, main
from harness.fitting import score
from harness.killing import free_port, trial
from harness.records import every_row

from lightning_sac import SAC


def kill(bench: Bench, kills: int = 200, seed: int = 0) -> None:
    """Kill runs at random moments, and check every resume. It needs a system that forks.

    The kills are shared evenly among SIGKILL and SIGTERM, one and two ranks, and online and offline runs. A
    run saves every few updates, so many kills land inside a save, and its small buffer wraps, so side files
    are also being deleted. A case gets its row only if after each kill:

    - No finished save is lost. After SIGTERM, no update is.
    - Each rank resumes with the weights, optimizer states and replay that it had when it saved.
    - Offline, the state at the end is that of a run that was never killed, bit for bit.
    """
    cases = list(product((signal.SIGKILL, signal.SIGTERM), (1, 2), (True, False)))
    for place, (number, ranks, online) in enumerate(cases):
        job = {
            "ranks": ranks,
            "online": online,
            "kills": kills // len(cases),
            "seed": len(cases) * seed + place,
        }
        bench.run({"signal": number.name} | job, trial, job | {"number": number}, all_cores=True)


def nodes(bench: Bench, updates: int = 4000, seed: int = 0) -> None:
    """Two torchrun nodes learn Pendulum-v1. Then one process tests the checkpoint on 100 episodes."""
    job = {"updates": updates, "seed": seed}
    bench.run(job, fit_on_two_nodes, job, all_cores=True)


def fit_on_two_nodes(updates: int, seed: int) -> dict[str, float]:
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    trainer = {"num_nodes": 2, "devices": 1, "strategy": "ddp", "accelerator": "cpu", "max_steps": updates}
    fit = ["-m", "lightning_sac", "fit", f"--seed_everything={seed}"]
    fit += [f"--trainer.{name}={value}" for name, value in trainer.items()]
    processes = [subprocess.Popen([*torchrun, f"--node-rank={rank}", *fit]) for rank in range(2)]
    codes = [process.wait() for process in processes]
    if any(codes):
        raise SystemExit(f"The nodes ended with {codes}.")
    (path,) = Path().rglob("last.ckpt")
    return {"return": score(SAC.load_from_checkpoint(path), "Pendulum-v1", 100)}


if __name__ == "__main__":
    main(__doc__, {kill: every_row, nodes: every_row}, resumes=False)
