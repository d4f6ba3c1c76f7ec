"""The eager update as a CUDA graph: one launch in place of some hundred."""

import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_sac.algorithm.update import Draws
from lightning_sac.core.batch import Batch
from lightning_sac.training import compat
from lightning_sac.training.backends.eager import Eager, Metrics
from lightning_sac.training.optimization import OptimizerStep

Replay = Callable[[], Any]
WARM_UP = 3
"""Eager updates of each kind before it is captured. They make Adam's state and the libraries' workspaces."""


def cuda_graph(work: Callable[[], Metrics]) -> tuple[Replay, Metrics]:
    """Record `work` without doing it. Returns what replays it, and the tensors that each replay fills."""
    graph = torch.cuda.CUDAGraph()
    # A stream on this device, not the one that torch keeps. The outer context survives a failed capture.
    options: dict[str, Any] = {"stream": torch.cuda.Stream(), "capture_error_mode": "thread_local"}
    with torch.cuda.stream(torch.cuda.current_stream()), torch.cuda.graph(graph, **options):
        metrics = work()
    return graph.replay, metrics


class CudaGraph(Eager):
    """Keeps a graph for the updates with the actor and one for those without.

    A replay reads fixed memory, so each batch, its noise and the learning rates are copied there.
    """

    name = "cuda_graph"

    def __init__(self, step: OptimizerStep) -> None:
        super().__init__(OptimizerStep(step.model, step.optimizers, step.ranks, step.guard))
        self.step.reads_guard = False  # A replay cannot branch.
        self._tensors = [*self.model.parameters(), *self.model.buffers()]
        self.graphs: dict[bool, tuple[Replay, Metrics]] = {}
        self._runs: Counter[bool] = Counter()
        self._layout: Any = None
        self._failed = False

    def update(self, batch: Batch, draws: Draws) -> Metrics:
        given, kind = (batch._replace(rewards_seen=None, env_steps=None), draws), draws.trains_actor
        sources, options = _tensors(given), [(group["betas"], group["eps"]) for group in self._groups()]
        layout = [(t.shape, t.dtype) for t in sources], self.addresses(self._tensors), options
        if layout != self._layout:
            self._layout, self._inputs = layout, compat.tree_map_only(Tensor, torch.clone, given)
            self._rates = [torch.zeros((), dtype=torch.float32, device=draws.noise.device) for _ in options]
            self.graphs, self._runs = {}, Counter()
        for fixed, source in zip(_tensors(self._inputs), sources, strict=True):
            fixed.copy_(source)
        for rate, group in zip(self._rates, self._groups(), strict=True):
            rate.fill_(group["lr"])
        self._runs[kind] += 1
        if kind not in self.graphs and self._runs[kind] > WARM_UP and not self._failed:
            self._record(kind)
        if kind not in self.graphs:
            return super().update(*given)
        replay, metrics = self.graphs[kind]
        replay()
        return metrics

    def _record(self, trains_actor: bool) -> None:
        batch, draws = self._inputs
        work = partial(super().update, batch, draws._replace(trains_actor=trains_actor))
        try:
            with self._capturable():
                self.graphs[trains_actor] = cuda_graph(work)
        except RuntimeError as error:
            self._failed = True
            reason = str(error).splitlines()[0]
            warnings.warn(f"The update runs eagerly, as it could not be captured: {reason}", stacklevel=2)

    @contextmanager
    def _capturable(self) -> Iterator[None]:
        """Only for the capture, so that checkpoints do not depend on the path."""
        groups = self._groups()
        before = [{key: group[key] for key in ("lr", "capturable")} for group in groups]
        for group, rate in zip(groups, self._rates, strict=True):
            group.update(lr=rate, capturable=True)
        try:
            yield
        finally:
            for group, values in zip(groups, before, strict=True):
                group.update(values)

    def _groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.step.optimizers for group in optimizer.param_groups]


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in compat.tree_leaves(tree) if isinstance(leaf, Tensor)]
