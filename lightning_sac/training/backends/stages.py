"""A whole update as one traced graph, cut into stages at its optimizer steps.

A stage holds a forward pass and its backward pass, so autograd does no work at run time, and only the
gradients that the step reads are computed.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx

from lightning_sac.algorithm.update import Losses, Phase
from lightning_sac.training.optimization import OptimizerStep

Generate = Callable[[fx.GraphModule, list[Tensor]], Callable[..., Sequence[Tensor]]]
NUMBERS = (torch.SymInt, torch.SymFloat, torch.SymBool)


def mark_step(phase: Phase, losses: Losses) -> Tensor:
    """Stands for `OptimizerStep` while an update is traced."""
    return step_marker(phase, reduce(torch.add, losses.values()))


@torch.compiler.allow_in_graph
def step_marker(phase: Phase, loss: Tensor) -> Tensor:
    return loss.new_zeros(())


class StagedGraph:
    """Runs a graph with markers. It raises `NotImplementedError` for one that cutting would change."""

    def __init__(self, traced: fx.GraphModule, step: OptimizerStep, generate: Generate) -> None:
        *nodes, output = traced.graph.nodes
        self.step, self._results = step, output.args[0]
        self._inputs = [node for node in nodes if node.op == "placeholder"]
        self._arithmetic = _arithmetic(nodes)
        self._stages: list[Stage] = []
        outside = {*self._inputs, *self._arithmetic}
        body: list[fx.Node] = []
        for node in nodes:
            if node.target is step_marker:
                self._stages.append(Stage(traced, body, node, step, generate))
                body = []
            elif node not in outside:
                body.append(node)
        if body:
            self._stages.append(Stage(traced, body, None, step, generate))
        self._computed = [node for node in output.all_input_nodes if node not in outside]
        read = [node for stage in self._stages for node in stage.inputs]
        self._numbers = [node for node in dict.fromkeys(read) if isinstance(_example(node), NUMBERS)]

    def __call__(self, *arguments: Any) -> Any:
        values = self.bind(arguments)
        return self.results(values | self.run(values | self.numbers(values)))

    def reads_host_tensors(self) -> bool:
        examples = (_example(node) for stage in self._stages for node in stage.inputs)
        return any(isinstance(example, Tensor) and example.device.type == "cpu" for example in examples)

    def bind(self, arguments: Sequence[Any]) -> dict[fx.Node, Any]:
        """The graph's inputs, and the Python numbers that follow from them."""
        values = dict(zip(self._inputs, arguments, strict=True))
        for node in self._arithmetic:
            values[node] = _evaluate(node, values)
        return values

    def numbers(self, values: dict[fx.Node, Any]) -> dict[fx.Node, Tensor]:
        """Those that the stages read, which take them as tensors."""
        dtype: Any = self.step.model.dtype
        return {
            node: torch.tensor(values[node], dtype=dtype if isinstance(values[node], float) else None)
            for node in self._numbers
        }

    def run(self, values: dict[fx.Node, Any]) -> dict[fx.Node, Tensor]:
        """Returns the tensors that the stages add to the results."""
        for stage in self._stages:
            stage(values)
        return {node: values[node] for node in self._computed}

    def results(self, values: dict[fx.Node, Any]) -> Any:
        return fx.map_arg(self._results, values.__getitem__)


class Stage:
    """The nodes up to a marker, the gradient of the marker's loss, and then the optimizer step."""

    def __init__(
        self,
        traced: fx.GraphModule,
        body: list[fx.Node],
        marker: fx.Node | None,
        step: OptimizerStep,
        generate: Generate,
    ) -> None:
        self.step, self._marker, self._generate = step, marker, generate
        inside, loss = set(body), marker.all_input_nodes if marker else []
        read = [*(earlier for node in body for earlier in node.all_input_nodes), *loss]
        self.inputs = list(dict.fromkeys(node for node in read if node not in inside))
        self._outputs = [node for node in body if node.users.keys() - inside - {marker}]
        for node in body:
            _check_static(node)
        for node in self._outputs:
            _check_crossing(node, node.users.keys() - inside - {marker})

        # Plain names, so that equal stages of two graphs have one entry in the cache.
        graph = fx.Graph()
        copies = {node: graph.placeholder(f"input_{i}") for i, node in enumerate(self.inputs)}
        for node in body:
            copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output([copies[node] for node in (*self._outputs, *loss)])
        self._forward = fx.GraphModule(traced, graph)
        self._compiled: dict[tuple[int | None, ...], tuple[Callable[..., Any], list[bool]]] = {}

    def __call__(self, values: dict[fx.Node, Any]) -> None:
        """Read the inputs from `values`, and add the outputs."""
        inputs = [values[node] for node in self.inputs]
        phase: Any = self._marker.args[0] if self._marker else None
        parameters = self.step.parameters(phase) if phase else []
        index_of = {id(tensor): i for i, tensor in enumerate(inputs)}
        indices = tuple([index_of.get(id(parameter)) for parameter in parameters])
        if indices not in self._compiled:
            self._compiled[indices] = self._compile(inputs, parameters, indices)
        compiled, reached = self._compiled[indices]
        with torch.no_grad():
            outputs = compiled(*inputs)
        values.update(zip(self._outputs, outputs, strict=False))
        if self._marker is not None:
            loss, gradient = outputs[-2:]
            values[self._marker] = self.step.descend(phase, loss, gradient, reached)

    def _compile(
        self, inputs: list[Tensor], parameters: list[Tensor], indices: Sequence[int | None]
    ) -> tuple[Callable[..., Any], list[bool]]:
        """`indices` has the index of each parameter among the inputs, or None if it is not there."""
        if any(tensor.grad_fn is not None for tensor in inputs):
            raise NotImplementedError("A gradient flows to a tensor from before the update.")
        reached: list[bool] = []

        def forward_and_backward(*tensors: Tensor) -> list[Tensor]:
            outputs = self._forward(*tensors)
            if self._marker is not None:
                loss, present = outputs[-1], [i for i in indices if i is not None]
                found = torch.autograd.grad(loss, [tensors[i] for i in present], allow_unused=True)
                by_index = dict(zip(present, found, strict=True))
                gradients = [None if i is None else by_index[i] for i in indices]
                reached.extend(gradient is not None for gradient in gradients)
                pairs = zip(parameters, gradients, strict=True)
                parts = [loss.new_zeros(p.numel(), dtype=p.dtype) if g is None else g for p, g in pairs]
                outputs.append(torch.cat([part.reshape(-1) for part in parts]))
            return [tensor.detach() for tensor in outputs]

        graph = make_fx(forward_and_backward, tracing_mode="fake")(*inputs)
        with torch.no_grad():
            return self._generate(graph, [tensor.detach() for tensor in inputs]), reached


def _arithmetic(nodes: list[fx.Node]) -> list[fx.Node]:
    """The nodes that compute with Python numbers which change, such as a schedule. They stay in Python."""
    known = {node for node in nodes if node.op == "placeholder" and isinstance(_example(node), NUMBERS)}
    found = []
    for node in nodes:
        sources = node.all_input_nodes
        # The tracer passes a float as a tensor, whose only use is to be unpacked.
        unpacks = node.target == "item" and sources[0].op == "placeholder" and len(sources[0].users) == 1
        if sources and isinstance(_example(node), NUMBERS) and (unpacks or known.issuperset(sources)):
            known.add(node)
            found.append(node)
    return found


def _evaluate(node: fx.Node, values: dict[fx.Node, Any]) -> Any:
    arguments, options = fx.map_arg((node.args, node.kwargs), values.__getitem__)
    if isinstance(node.target, str):
        return getattr(arguments[0], node.target)(*arguments[1:], **options)
    return node.target(*arguments, **options)


def _check_static(node: fx.Node) -> None:
    value = _example(node)
    sizes = value.shape if isinstance(value, Tensor) else [value]
    if any(isinstance(size, NUMBERS) for size in sizes):
        raise NotImplementedError(f"The size or the value of {node.name} is known only at run time.")


def _check_crossing(node: fx.Node, later: set[fx.Node]) -> None:
    """A stage hands on tensors only, and without their gradients."""
    value = _example(node)
    if not isinstance(value, Tensor) or (value.requires_grad and {use.target for use in later} != {"detach"}):
        raise NotImplementedError(f"{node.name} is needed on both sides of an optimizer step.")


def _example(node: fx.Node) -> Any:
    return node.meta.get("example_value")
