"""Kills a run again and again, and checks every resume."""

import hashlib
import multiprocessing
import os
import random
import signal
import socket
import sys
import time
import warnings
from importlib import import_module
from pathlib import Path
from typing import Any

import lightning
import numpy as np
import torch

from harness.fitting import QUIET
from lightning_sac import SAC, ReplayBuffer, ReplayDataModule
from lightning_sac.callbacks import Checkpoints

FORK = multiprocessing.get_context("fork")
PATIENCE = 180


def digest(trainer: Any) -> str:
    """Of the transitions in any order, and without truncation, since a resume ends the open episodes."""
    tensors = [value for name, value in trainer.lightning_module.state_dict().items() if "agent" in name]
    for optimizer in trainer.optimizers:
        states = optimizer.state_dict()["state"]
        tensors += [states[number][name] for number in sorted(states) for name in sorted(states[number])]
    parts = [tensor.numpy().tobytes() for tensor in tensors]
    if trainer.datamodule.env is not None:
        held = trainer.datamodule.replay.recording()
        (states,) = held.observations.values()
        columns = states[: held.num_rows], held.actions, held.rewards, states[held.successor], held.terminated
        parts += sorted(row.tobytes() for row in np.column_stack(columns))
    return hashlib.sha256(b"".join(parts)).hexdigest()[:12]


class Watched(Checkpoints):
    """Tells the parent what rank 0 does, through memory that outlives the process."""

    def __init__(self, every: int | None) -> None:
        super().__init__(every_n_steps=every)
        self.status = FORK.RawArray("i", 3)  # Updates made, the latest finished save, and whether it saves.
        self.reports, self.report = FORK.Pipe(duplex=False)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        super().on_train_start(trainer, pl_module)
        digests = pl_module.ranks.gather(digest(trainer)) if trainer.global_step else None
        if trainer.is_global_zero:
            self.status[0] = self.status[1] = trainer.global_step
            self.report.send((trainer.global_step, digests))

    def on_train_batch_end(self, trainer: Any, *arguments: Any) -> None:
        if trainer.is_global_zero:
            self.status[0] = trainer.global_step
        super().on_train_batch_end(trainer, *arguments)

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        checkpoint["digests"] = pl_module.ranks.gather(digest(trainer))

    def save_now(self, trainer: Any) -> None:
        self.status[2] = True
        super().save_now(trainer)
        self.status[1:] = trainer.global_step, False


def logs() -> ReplayBuffer:
    rng, buffer = np.random.default_rng(0), ReplayBuffer(1000)
    states = rng.normal(size=(1001, 3)).astype(np.float32)
    for row in range(1000):
        buffer.add(states[row], rng.uniform(-1, 1, 1), rng.normal(), states[row + 1], False, row % 50 == 49)
    return buffer


def train(
    rank: int, ranks: int, port: int, online: bool, folder: Path, steps: int, callback: Watched
) -> None:
    if ranks > 1:
        os.environ |= {"LOCAL_RANK": str(rank), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    lightning.seed_everything(0, verbose=False)
    if online:
        data = ReplayDataModule(env="Pendulum-v1", num_envs=2, random_steps=200, buffer={"capacity": 300})
    else:
        data = ReplayDataModule(logs(), updates_per_epoch=50)
    options = QUIET | {
        "enable_checkpointing": True,
        "devices": ranks,
        "strategy": "ddp" if ranks > 1 else "auto",
    }
    trainer = lightning.Trainer(max_steps=steps, default_root_dir=folder, callbacks=callback, **options)
    last = folder / "checkpoints" / "last.ckpt"
    trainer.fit(SAC(), datamodule=data, ckpt_path=last if last.exists() else None)


def free_port() -> int:
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        return free.getsockname()[1]


def start(ranks: int, *arguments: Any) -> list[Any]:
    port = free_port()
    processes = [FORK.Process(target=train, args=(rank, ranks, port, *arguments)) for rank in range(ranks)]
    for process in processes:
        process.start()
    return processes


def saved_in(folder: Path) -> tuple[int, list[str] | None]:
    last = folder / "checkpoints" / "last.ckpt"
    saved = torch.load(last) if last.exists() else {"global_step": 0, "digests": None}
    return saved["global_step"], saved["digests"]


def check(condition: bool, processes: list[Any], failure: str) -> None:
    if not condition:
        for process in processes:
            process.kill()
        sys.exit(f"FAILED: {failure}")


def resume(ranks: int, online: bool, folder: Path, steps: int, every: int | None) -> tuple[list[Any], Any]:
    expected, callback = saved_in(folder), Watched(every)
    processes = start(ranks, online, folder, steps, callback)
    found = callback.reports.recv() if callback.reports.poll(PATIENCE) else "no report"
    check(found == expected, processes, f"the checkpoint has {expected}, and the resumed run {found}.")
    return processes, callback.status


def codes_of(processes: list[Any]) -> list[int | None]:
    for process in processes:
        process.join(PATIENCE)
    return [process.exitcode for process in processes]


def trial(number: int, ranks: int, online: bool, kills: int, seed: int) -> dict[str, int]:
    """Counts the kills that fell during a save, and the updates that the run made in all."""
    import_module("torch._dynamo")  # Or each forked run would import it, as its optimizers ask for it.
    warnings.filterwarnings("error", module="lightning_sac")  # Such as that of a missing side file.
    rng, folder, during_saves = random.Random(seed), Path.cwd(), 0
    for _ in range(kills):
        processes, status = resume(ranks, online, folder / "killed", 10**6, 7)
        first, skips_start = status[0], rng.random() < 0.8  # The start takes long, and would get every kill.
        while skips_start and status[0] == first and processes[0].is_alive():
            time.sleep(0.01)
        time.sleep(rng.uniform(0, 1))
        check(all(process.is_alive() for process in processes), processes, "the run ended by itself.")
        during_saves += status[2]
        # A scheduler signals every rank, and a person may signal one.
        for process in rng.sample(processes, rng.randint(1, ranks) if number == signal.SIGTERM else ranks):
            os.kill(process.pid, number)
        codes, (step, _) = codes_of(processes), saved_in(folder / "killed")
        check(step >= status[1], processes, f"update {status[1]} was saved, and the checkpoint has {step}.")
        if number == signal.SIGTERM:
            check(codes == [143] * ranks, processes, f"the exit codes are {codes}.")
            check(step == status[0], processes, f"{status[0]} updates were made, and {step} saved.")
    steps = saved_in(folder / "killed")[0] + 5
    for name in ["killed"] if online else ["killed", "whole"]:
        processes, _ = resume(ranks, online, folder / name, steps, None)
        check(codes_of(processes) == [0] * ranks, processes, "the last run failed.")
    if not online:
        check(saved_in(folder / "killed") == saved_in(folder / "whole"), [], "the kills changed the result.")
    return {"during_a_save": during_saves, "updates": steps}
