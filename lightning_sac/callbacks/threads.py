"""How many threads torch gets in a run on the CPU."""

import os
from pathlib import Path
from typing import Any

import psutil
import torch
from lightning.pytorch import Callback, Trainer

from lightning_sac.extensions.points.networks.pooled import CloudEncoder
from lightning_sac.networks import Agent
from lightning_sac.training import compat

VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS")
SET_AT_IMPORT = any(map(os.environ.get, VARIABLES))
"""Lightning sets the first one too, as it launches several ranks."""
WORK_PER_THREAD = 100_000_000
"""Trained weights times rows. Twin critics and an actor of 256x256, with 256 rows, have 56 million."""
USUAL_BATCH = 256
"""For a loader that does not tell its own size."""


class ThreadCount(Callback):
    """Gives small networks one thread, unless the user has chosen a number.

    Threads wait for each other in every operation. So beside one busy process, two make a small update three
    times as slow as one does. The count follows from sizes and never from the load: a seed must reproduce.
    """

    def __init__(self) -> None:
        self._change: tuple[int, int] | None = None

    def on_fit_start(self, trainer: Trainer, pl_module: Any) -> None:
        if trainer.strategy.root_device.type != "cpu" or _is_users_choice(trainer):
            return
        available = torch.get_num_threads()
        chosen = threads_for(pl_module.agent, _trained_weights(pl_module), _batch_size(trainer), available)
        if chosen != available:
            torch.set_num_threads(chosen)
            self._change = available, chosen

    def on_fit_end(self, trainer: Trainer, pl_module: Any) -> None:
        self._restore()

    def on_exception(self, trainer: Trainer, pl_module: Any, exception: BaseException) -> None:
        self._restore()

    def _restore(self) -> None:
        """A count that a hook has set in the meantime stays."""
        if self._change is not None and torch.get_num_threads() == self._change[1]:
            torch.set_num_threads(self._change[0])
        self._change = None


def threads_for(agent: Agent, weights: int, rows: int, available: int) -> int:
    """Cameras and point clouds get all: they apply each weight to many pixels or points."""
    kinds = {feature.kind for feature in agent.spec.observations.values()}
    if kinds & {"image", "points"} or any(isinstance(module, CloudEncoder) for module in agent.modules()):
        return available
    return min(max(round(weights * rows / WORK_PER_THREAD), 1), available)


def default_threads() -> int:
    """What torch starts with, which it does not tell once the count has been set."""
    if not torch.backends.mkl.is_available():
        return torch.get_num_interop_threads()  # The two have the same default.
    try:  # MKL counts the physical cores that this process may use.
        places = [Path(f"/sys/devices/system/cpu/cpu{cpu}/topology") for cpu in os.sched_getaffinity(0)]
        return len({(place / "thread_siblings_list").read_text() for place in places})
    except (AttributeError, OSError):
        return psutil.cpu_count(logical=False) or 1


def _is_users_choice(trainer: Trainer) -> bool:
    count = torch.get_num_threads()
    launched = trainer.world_size > 1 and os.environ.get(VARIABLES[0]) == str(count)
    if launched:
        return SET_AT_IMPORT
    return any(map(os.environ.get, VARIABLES)) or count != default_threads()


def _trained_weights(model: torch.nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)


def _batch_size(trainer: Trainer) -> int:
    size = getattr(compat.train_loader_of(trainer), "batch_size", None)
    return size if isinstance(size, int) else USUAL_BATCH
