"""A controller as a graph that runs without this package: ONNX or `torch.export`."""

import copy
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_sac.core.actions import slices
from lightning_sac.core.observations import example_batch
from lightning_sac.core.spec import describe
from lightning_sac.errors import UsageError
from lightning_sac.networks.agent import PolicyNetwork

OUTPUT, METADATA_KEY = "action", "lightning_sac"
OPSET = 18


class _Positional(nn.Module):
    """One argument for each observation key, in the order of the spec."""

    def __init__(self, network: PolicyNetwork) -> None:
        super().__init__()
        self.network = copy.deepcopy(network).to("cpu", torch.float32)

    def forward(self, *inputs: Tensor) -> Tensor | tuple[Tensor, ...]:
        """The action, or for a Dict or Tuple each of its arrays. Choices come as int64.

        A chunk has its steps on the second axis.
        """
        spec = self.network.spec
        action = self.network(dict(zip(spec.observations, inputs, strict=True)))
        if parts := spec.action_parts:
            steps = action.shape[1:-1]
            arrays = [
                action[..., own].reshape(-1, *steps, *p.shape)
                for p, own in zip(parts, slices(parts), strict=True)
            ]
            whole = (np.dtype(part.dtype).kind in "iu" for part in parts)
            return tuple(a.round().long() if cast else a for a, cast in zip(arrays, whole, strict=True))
        if not spec.continuous_size:
            return action.long()
        return action.round() if np.dtype(spec.action_dtype).kind in "iu" else action


def write_pt2(network: PolicyNetwork, config: str, path: Path) -> None:
    with _exporting(), path.open("wb") as file:
        program = _trace(network)
        for node in program.graph.nodes:
            node.meta.pop("stack_trace", None)  # It has the paths of this machine.
        torch.export.save(program, file, extra_files={METADATA_KEY: config})


def write_onnx(network: PolicyNetwork, config: str, path: Path) -> None:
    with _exporting():
        program = torch.onnx.export(
            _trace(network),
            opset_version=OPSET,
            custom_translation_table={torch.ops.aten.sort.stable: _stable_sort},
            verbose=False,
        )
    assert program is not None
    model = program.model
    model.metadata_props[METADATA_KEY] = config
    for node in model.graph.all_nodes():
        node.metadata_props.clear()  # Stack traces, with the paths of this machine.
        for value in node.outputs:
            value.name = f"/{value.name}"  # A key such as "view" must not meet an inner name.
    keys = list(network.spec.observations)
    outputs = [f"{OUTPUT}.{part.name}" for part in network.spec.action_parts] or [OUTPUT]
    names = [*keys, *(f"next_{name}" if name in keys else name for name in outputs)]
    for value, name in zip((*model.graph.inputs, *model.graph.outputs), names, strict=True):
        assert value.shape is not None
        value.name, value.shape = name, value.shape.copy()
        value.shape[0] = "batch"
    path.write_bytes(program.model_proto.SerializeToString())


@torch.no_grad()
def _trace(network: PolicyNetwork) -> torch.export.ExportedProgram:
    if resized := {key: feature for key, feature in network.spec.observations.items() if feature.resized}:
        warnings.warn(
            f"The graph takes images that are resized already: {describe(resized)}. Training used bilinear "
            "filtering with antialiasing, as in Pillow.",
            stacklevel=2,
        )
    example = example_batch(network.spec.observations, 3)
    inputs = tuple(torch.from_numpy(array) for array in example.values())
    batch = torch.export.Dim("batch", min=1)
    shapes = (tuple({0: batch} for _ in inputs),)
    return torch.export.export(_Positional(network).eval(), inputs, dynamic_shapes=shapes, strict=False)


def _stable_sort(x: Any, stable: bool | None = None, dim: int = -1, descending: bool = False) -> Any:
    """The exporter has no stable sort. ONNX's TopK is one, since it breaks ties by index."""
    op = import_module("onnxscript").opset18
    size = op.Gather(op.Shape(x), op.Constant(value_ints=[dim]))
    return op.TopK(x, size, axis=dim, largest=int(descending), sorted=1)


@contextmanager
def _exporting() -> Iterator[None]:
    """Hide the exporters' remarks on their own internals, and name the cause if they fail."""
    previous = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            yield
    except (RuntimeError, TypeError, NotImplementedError) as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0][:300]
        raise UsageError(
            f"This policy cannot be exported as a graph: {cause} An encoder must take any batch size, and "
            "not branch on its data. The safetensors format works for every policy."
        ) from error
    finally:
        logging.disable(previous)
