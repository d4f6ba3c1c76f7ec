"""How many threads torch gets in a run on the CPU."""

import os
from pathlib import Path
from typing import Any

import psutil
import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from lightning_sac.training import compat
from lightning_sac.training.protocols import Learner
from lightning_sac.utils.profiling import count_parameters

VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS")
SET_AT_IMPORT = any(map(os.environ.get, VARIABLES))
"""Lightning sets the first one too, as it launches several ranks."""
WORK_PER_THREAD = 100_000_000
"""Trained weights times rows. Twin critics and an actor of 256x256, with 256 rows, have 56 million."""
USUAL_BATCH = 256
"""For a loader that does not tell its own size."""


class ThreadCount(Callback):
    """Gives small networks one thread, and leaves a CPU free, unless the user has chosen a number.

    Threads wait for each other in every operation. So if one must share its CPU, an update is several times
    as slow as on one thread. The count follows from sizes and never from the load: a seed must reproduce.
    Only a backend whose results do not depend on it may take a core that is left over.
    """

    _change: tuple[int, int] | None = None

    def on_fit_start(self, trainer: Trainer, pl_module: Any) -> None:
        if trainer.strategy.root_device.type != "cpu" or _is_users_choice(trainer):
            return
        weights = count_parameters(pl_module, trainable_only=True)
        rows = getattr(compat.train_loader_of(trainer), "batch_size", None)
        work = weights * (rows if isinstance(rows, int) else USUAL_BATCH)
        available = torch.get_num_threads()
        wanted = available if _is_spatial(pl_module) else round(work / WORK_PER_THREAD)
        chosen = max(min(wanted, usable_cpus() - 1), 1)
        if chosen < available:
            torch.set_num_threads(chosen)
            self._change = available, chosen
            pl_module.has_spare_core = True

    def on_fit_end(self, trainer: Trainer, pl_module: Any) -> None:
        """A count that a hook has set in the meantime stays."""
        if self._change is not None and torch.get_num_threads() == self._change[1]:
            torch.set_num_threads(self._change[0])
        self._change, pl_module.has_spare_core = None, False

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.on_fit_end(trainer, pl_module)


def _is_spatial(model: Learner) -> bool:
    """Whether an encoder applies each weight to many pixels or points. It then has work for all threads."""
    features, parts = model.agent.spec.observations, model.settings.encoder.parts
    in_parts = {key for part in parts for key in part["keys"]}
    return any(
        feature.kind in ("image", "points") or (key in in_parts and len(feature.shape) > 1)
        for key, feature in features.items()
    )


def usable_cpus() -> int:
    """The logical ones that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def default_threads() -> int:
    """What torch starts with, which it does not tell once the count has been set."""
    if not torch.backends.mkl.is_available():
        return torch.get_num_interop_threads()  # The two have the same default.
    try:  # MKL counts the physical cores that this process may use.
        cpus = [Path(f"/sys/devices/system/cpu/cpu{n}/topology") for n in os.sched_getaffinity(0)]
        return len({(cpu / "thread_siblings_list").read_text() for cpu in cpus})
    except (AttributeError, OSError):
        return psutil.cpu_count(logical=False) or 1


def _is_users_choice(trainer: Trainer) -> bool:
    count = torch.get_num_threads()
    launched = trainer.world_size > 1 and os.environ.get(VARIABLES[0]) == str(count)
    if launched:
        return SET_AT_IMPORT
    return any(map(os.environ.get, VARIABLES)) or count != default_threads()
