"""Ways to run the update. The eager one defines it, and a faster one gives way to whatever it would bypass.

docs/speed.md has their methods.
"""

import logging
from typing import Any

import numpy as np
import torch

from lightning_sac.algorithm.update import Draws
from lightning_sac.core.batch import Batch
from lightning_sac.core.devices import can_capture
from lightning_sac.core.observations import Arrays
from lightning_sac.training import compat
from lightning_sac.training.backends import coverage
from lightning_sac.training.backends.compiled import WORTH_COMPILING, Compiled, History
from lightning_sac.training.backends.cuda_graph import WORTH_TRACING, CudaGraph, TracedGraph
from lightning_sac.training.backends.eager import Descend, Eager, Metrics
from lightning_sac.training.optimization import OptimizerStep

log = logging.getLogger("lightning_sac.fast")
BYPASSING = ("cpu_kernels", "cuda_graph")
"""The backends that must be told of a change to the model."""


def fastest_on(device: torch.device) -> str:
    return "cpu_kernels" if device.type == "cpu" else "cuda_graph" if can_capture(device) else "eager"


class Backends:
    """Chooses a backend at the first update, and again whenever something has changed the model."""

    def __init__(self, step: OptimizerStep, descend: Descend, history: History) -> None:
        self.step, self.model, self._descend, self._history = step, step.model, descend, history
        self.current, self._chosen = Eager(step, descend), False

    def update(self, batch: Batch, draws: Draws) -> Metrics:
        if not self._chosen:
            self._choose(batch)
        elif self.current.name in BYPASSING and self._fingerprint(batch) != self._seen:
            name = self.current.name
            self._use(name, coverage.reason_to_decline(name, self.step, batch), batch)
        return self.current.update(batch, draws)

    def explore(self, observation: Arrays, noise: Any) -> Any:
        if not isinstance(noise, torch.Tensor) or isinstance(self.current, CudaGraph):
            return self.current.explore(observation, noise)
        if self.current.name == "cpu_kernels" and noise.is_cpu:  # They work on the tensors' own memory.
            views = {key: np.asarray(tensor) for key, tensor in observation.items()}
            return torch.from_numpy(self.current.explore(views, noise.numpy()))
        return self.model.agent.act(observation, noise)

    def _choose(self, batch: Batch) -> None:
        settings = self.model.settings
        name = fastest_on(self.model.device) if settings.backend == "auto" else settings.backend
        reason = coverage.reason_to_decline(name, self.step, batch)
        if reason is None and name == "cpu_kernels":
            from lightning_sac.training.backends.cpu_kernels import probe  # Importing numba takes a while.

            reason = None if probe.agrees_with_eager(self.model) else "the algorithm's code has been edited"
        # Each backend has its own messages between ranks, so all must take the same.
        self._use(name, next(filter(None, self.model.ranks.gather(reason)), None), batch)

    def _use(self, name: str, reason: str | None, batch: Batch) -> None:
        self.current.close()
        self.current = Eager(self.step, self._descend)
        if reason is None and name == "cpu_kernels":
            from lightning_sac.training.backends.cpu_kernels.update import CpuKernels

            self.current = CpuKernels(self.step, bfloat16=torch.get_float32_matmul_precision() == "medium")
        elif reason is None and name == "cuda_graph":
            self.current = CudaGraph(self.step)
        elif reason is None and name == "compiled":
            self.current = Compiled(self.step, self._descend, self._history)
        elif reason is not None and self._compiles_later(name, batch):
            later = (Compiled, WORTH_COMPILING) if name == "cpu_kernels" else (TracedGraph, WORTH_TRACING)
            self.current = later[0](self.step, self._descend, self._history, first=later[1])
        if self.model.ranks.rank == 0 and (reason or not self._chosen):
            self._announce(name, reason)
        self._chosen = True
        self._modules, self._parameters = list(self.model.modules()), list(self.model.parameters())
        self._registries = compat.registries_of(self._modules)
        self._seen = self._fingerprint(batch)

    def _announce(self, name: str, reason: str | None) -> None:
        if reason is None:
            bfloat16 = getattr(self.current, "bfloat16", False)
            log.info(f"Backend: {name}, with bfloat16 products." if bfloat16 else f"Backend: {name}.")
            return
        level = logging.INFO if self.model.settings.backend == "auto" else logging.WARNING
        if isinstance(self.current, TracedGraph):
            log.info(f"Backend: eager, and a traced cuda_graph from update {WORTH_TRACING} ({reason}).")
            return
        later = isinstance(self.current, Compiled)
        taken = f"eager, and compiled from update {WORTH_COMPILING}" if later else "eager"
        log.log(level, f"Backend: {taken} ({name} declined: {reason}).")

    def _compiles_later(self, declined: str, batch: Batch) -> bool:
        """Whether `auto` falls back on tracing the model's code."""
        settings = self.model.settings
        if not (settings.backend == "auto" and coverage.gains_by_compiling(self.model)):
            return False
        if declined == "cuda_graph":
            mixed = torch.is_autocast_enabled(self.model.device.type)
            return not mixed and coverage.reason_to_decline(declined, self.step, batch, traced=True) is None
        return declined == "cpu_kernels" and coverage.reason_to_decline("compiled", self.step, batch) is None

    def _fingerprint(self, batch: Batch) -> list[Any]:
        """Cheap enough for every update. It changes with all that a callback may do to the model."""
        groups = [group for optimizer in self.step.optimizers for group in optimizer.param_groups]
        return [
            [id(part) for held in self._registries for part in held.values()],
            [module.training for module in self._modules],
            [parameter.requires_grad for parameter in self._parameters],
            [(id(g), len(g["params"]), *map(g.get, coverage.ADAM_VARIANTS)) for g in groups],
            (
                compat.hooks_registered(),
                id(self.model.settings),
                torch.is_anomaly_enabled(),
                batch.weight is None,
            ),
        ]
