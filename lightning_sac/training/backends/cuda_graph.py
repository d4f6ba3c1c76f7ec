"""The eager update as a CUDA graph."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor, fx

from lightning_sac.algorithm.update import Draws
from lightning_sac.core.batch import Batch
from lightning_sac.core.devices import to_device
from lightning_sac.core.observations import Arrays
from lightning_sac.networks import Agent
from lightning_sac.training import compat
from lightning_sac.training.backends.compiled import Compiled, Form, History
from lightning_sac.training.backends.eager import Descend, Eager, Metrics
from lightning_sac.training.optimization import OptimizerStep
from lightning_sac.utils.cuda_graphs import Graphed, cloned

WORTH_TRACING = 1000
"""The update at which `auto` traces the user's own code."""


class CudaGraph(Eager):
    """For code that is known to do the same on every update. It replays without running any of it."""

    name = "cuda_graph"

    def __init__(self, step: OptimizerStep) -> None:
        super().__init__(_replayable(step))
        self._tensors = [*self.model.parameters(), *self.model.buffers()]
        self._update = Graphed(super().update, self.model.device, "The update", step.optimizers)
        self._act = Graphed(self.model.agent.act, self.model.device, "Exploration")

    def update(self, batch: Batch, draws: Draws) -> Metrics:
        return self._update(batch, draws, reads=self._tensors)

    def explore(self, observation: Arrays, noise: np.ndarray) -> np.ndarray:
        agent = self.model.agent
        if getattr(agent.act, "__func__", None) is not Agent.act:
            return super().explore(observation, noise)
        actions = self._act(agent.tensor(observation), agent.tensor(noise), reads=self._tensors)
        return actions.clone() if isinstance(noise, Tensor) else actions.cpu().numpy()

    def close(self) -> None:
        self._update.clear()
        self._act.clear()


class TracedGraph(Compiled):
    """For the user's own code. torch's tracer checks before each replay that it would still do the same.

    A number that changes, such as a schedule's, becomes an input of the graph.
    """

    def __init__(self, step: OptimizerStep, descend: Descend, history: History, first: int) -> None:
        super().__init__(step, descend, history, first)
        self._graphs: list[Graphed] = []
        self._fixed: Any = None

    @property
    def name(self) -> str:  # type: ignore[override]
        return "cuda_graph" if self.form == "whole" else "eager"

    def close(self) -> None:
        for graph in self._graphs:
            graph.clear()

    def _begin(self, rows: int) -> None:
        self.history.rows, self._listened = rows, False
        self._take("whole")

    def _prepare(self, form: Form) -> None:
        from lightning_sac.training.backends import compiler, stages  # A short run never imports them.

        if form != "whole":
            raise NotImplementedError("it does not trace as one graph, or something listens to its steps")
        self._plain_step = _replayable(self.step)
        self.form, self._compiler = form, compiler.Compiler(self._plain_step)
        whole = self._compiler.whole(self._compute_whole, self._staged)
        self._compute = partial(whole, stages.mark_step)

    def _staged(self, graph: fx.GraphModule) -> Callable[..., Any]:
        from lightning_sac.training.backends.stages import StagedGraph

        step, device = self._plain_step, self.model.device
        staged = StagedGraph(graph, step, lambda stage, _: stage)
        if staged.reads_host_tensors():
            raise NotImplementedError("it reads a tensor on the CPU. Register that as a buffer")
        given: dict[fx.Node, Any] = {}

        def compute(inputs: dict[fx.Node, Tensor], addresses: tuple[int, ...]) -> dict[fx.Node, Tensor]:
            step.begin_update()
            return staged.run(given | inputs)

        replay = Graphed(compute, device, "The update", step.optimizers)
        self._graphs.append(replay)

        def call(*arguments: Any) -> Any:
            """The batch and the numbers are copied to the graph. Weights and all else stay where they are."""
            given.update(values := staged.bind(arguments))
            inputs = {node: to_device(number, device) for node, number in staged.numbers(values).items()}
            inputs |= {node: value for node, value in values.items() if id(value) in self._fixed}
            others = [value for node, value in values.items() if node not in inputs and _on_device(value)]
            return staged.results(values | cloned(replay(inputs, tuple(map(Tensor.data_ptr, others)))))

        return call

    def _update_in_any_form(self, batch: Batch, draws: Draws) -> Metrics:
        self._fixed = {id(leaf) for leaf in compat.tree_leaves((batch, draws)) if isinstance(leaf, Tensor)}
        return super()._update_in_any_form(batch, draws)


def _replayable(step: OptimizerStep) -> OptimizerStep:
    """One that calls no hooks, and does the same work on every update."""
    plain = OptimizerStep(step.model, step.optimizers, step.ranks, step.guard)
    plain.reads_guard, plain.repeats = False, True
    return plain


def _on_device(value: Any) -> bool:
    return isinstance(value, Tensor) and not value.is_cpu
