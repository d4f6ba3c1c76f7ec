"""The eager update as a CUDA graph: one launch in place of some hundred."""

import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from lightning_sac.core.batch import Batch
from lightning_sac.core.observations import Arrays
from lightning_sac.networks.agent import Agent
from lightning_sac.training.optimization import OptimizerStep, Step, addresses

Metrics = dict[str, Tensor]
WARM_UP = 3
"""Eager updates of each kind before it is captured. They make Adam's state and the libraries' workspaces."""


def cuda_graph(work: Callable[[], Metrics]) -> tuple[Step, Metrics]:
    """Record `work` without doing it. Returns what replays it, and the tensors that each replay fills."""
    graph = torch.cuda.CUDAGraph()
    # A stream on this device, not the one that torch keeps. The outer context survives a failed capture.
    options: dict[str, Any] = {"stream": torch.cuda.Stream(), "capture_error_mode": "thread_local"}
    with torch.cuda.stream(torch.cuda.current_stream()), torch.cuda.graph(graph, **options):
        metrics = work()
    return graph.replay, metrics


class CapturedUpdate:
    """Keeps a graph for the updates with the actor and one for those without. A replay reads fixed memory,
    so each batch, its noise and the learning rates are copied there."""

    def __init__(
        self,
        agent: Agent,
        eager: Callable[..., Metrics],
        descents: Sequence[OptimizerStep],
        capture: Callable[[Callable[[], Metrics]], tuple[Step, Metrics]] = cuda_graph,
    ) -> None:
        self.agent, self._eager, self._descents, self._capture = agent, eager, descents, capture
        self._tensors = [*agent.parameters(), *agent.buffers()]
        self.graphs: dict[bool, tuple[Step, Metrics]] = {}
        self._runs: Counter[bool] = Counter()
        self._layout: Any = None
        self._failed = False

    def update(
        self, batch: Batch, noise: Tensor, subset: Tensor | None, with_actor: bool, step: Step
    ) -> Metrics:
        given = batch._replace(rewards_seen=None, env_steps=None), noise, subset
        sources = _tensors(given)
        layout = [(t.shape, t.dtype) for t in sources], addresses(self._tensors, self._descents)
        if layout != self._layout:
            self._layout, self._inputs = layout, tree_map_only(Tensor, torch.clone, given)
            self._rates = [torch.zeros((), dtype=torch.float32, device=noise.device) for _ in self._groups()]
            self.graphs, self._runs = {}, Counter()
        for fixed, source in zip(_tensors(self._inputs), sources, strict=True):
            fixed.copy_(source)
        for rate, group in zip(self._rates, self._groups(), strict=True):
            rate.fill_(group["lr"])
        self._runs[with_actor] += 1
        if with_actor not in self.graphs and self._runs[with_actor] > WARM_UP and not self._failed:
            self._record(with_actor)
        if with_actor not in self.graphs:
            return self._eager(*given, with_actor, step)
        replay, metrics = self.graphs[with_actor]
        self._descents[0].step_instead(step, replay)
        return metrics

    def explore(self, observation: Arrays, noise: np.ndarray) -> np.ndarray:
        return self.agent.act(observation, torch.from_numpy(noise))

    def _record(self, with_actor: bool) -> None:
        work = partial(self._eager, *self._inputs, with_actor, self._descents[0].optimizer.step)
        try:
            with self._capturable():
                self.graphs[with_actor] = self._capture(work)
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
        return [group for descent in self._descents for group in descent.optimizer.param_groups]


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]
