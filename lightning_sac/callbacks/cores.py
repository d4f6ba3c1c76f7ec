"""Keeping CPU ranks and gloo's threads out of each other's way, on Linux."""

import os
from contextlib import ExitStack, suppress
from pathlib import Path

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

THREADS = Path("/proc/self/task")


class PinCores(Callback):
    """When ranks fill the cores, an all-reduce takes some milliseconds for no reason but scheduling.

    gloo's socket thread wakes, takes the core of the thread whose lock it needs, and spins for a whole time
    slice. So during training it may not take a core by waking, and each rank keeps to its own cores.
    """

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._undo = ExitStack()
        if pl_module.device.type != "cpu" or not hasattr(os, "SCHED_BATCH"):
            return
        cores, each = sorted(os.sched_getaffinity(0)), torch.get_num_threads()
        own = cores[trainer.local_rank * each :][:each] if each * trainer.num_devices == len(cores) else None
        for task in THREADS.glob("*"):
            with suppress(OSError):  # The thread has ended, or a sandbox forbids this.
                if (task / "comm").read_text().startswith("gloo_tcp_loop"):
                    os.sched_setscheduler(int(task.name), os.SCHED_BATCH, os.sched_param(0))
        if own:
            _keep_to(own)
            self._undo.callback(_keep_to, cores)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._undo.close()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        getattr(self, "_undo", ExitStack()).close()


def _keep_to(cores: list[int]) -> None:
    for task in THREADS.glob("*"):
        with suppress(OSError):
            os.sched_setaffinity(int(task.name), cores)
