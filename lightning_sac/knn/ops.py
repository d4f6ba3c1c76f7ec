"""The kernels as `torch.library` operators, which `torch.compile` treats as opaque calls.

`torch.library.custom_op` would be shorter, but its first call imports the whole compiler.
"""

import importlib.util
import math
import warnings
from functools import cache
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from lightning_sac.errors import UsageError
from lightning_sac.knn import plain
from lightning_sac.knn.checks import MAX_POINTS
from lightning_sac.knn.metric import squared_radius

_ARGUMENTS = "Tensor x, SymInt k, Tensor? batch, bool loop, float? max_radius"
torch.library.define("lightning_sac::knn", f"({_ARGUMENTS}) -> (Tensor, Tensor)")
torch.library.define("lightning_sac::knn_graph", f"({_ARGUMENTS}, int centre_row) -> Tensor")
torch.library.define("lightning_sac::neighbour_argmax", "(Tensor table, Tensor index) -> Tensor")


@cache
def backend(device_type: str) -> ModuleType:
    """The module whose `search` serves a device. numba and Triton are first imported here."""
    if device_type == "cpu":
        return importlib.import_module("lightning_sac.knn.cpu")
    if device_type == "cuda" and importlib.util.find_spec("triton"):
        return _if_it_runs("lightning_sac.knn.gpu", device_type)
    return plain


def _if_it_runs(name: str, device_type: str) -> ModuleType:
    """Triton builds its launcher at the first call. That needs a C compiler and Python's headers."""
    try:
        module = importlib.import_module(name)
        module.search(torch.eye(2, device=device_type), 1, None, False, math.inf)
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        warnings.warn(
            f"The kNN search uses plain torch, which is slower, since Triton failed: {cause} It needs a C "
            "compiler and Python's headers.",
            stacklevel=2,
        )
        return plain
    return module


def _backend_for(x: Tensor) -> ModuleType:
    if len(x) > MAX_POINTS:
        raise UsageError(f"x has {len(x)} points; search at most {MAX_POINTS} in one call.")
    return backend(x.device.type)


def _knn(
    x: Tensor, k: int, batch: Tensor | None, loop: bool, max_radius: float | None
) -> tuple[Tensor, Tensor]:
    if len(x) == 0 or k == 0:
        return _knn_shapes(x, k)
    return _backend_for(x).search(x.detach(), k, batch, loop, squared_radius(max_radius))


def _knn_graph(
    x: Tensor, k: int, batch: Tensor | None, loop: bool, max_radius: float | None, centre_row: int
) -> Tensor:
    if len(x) == 0 or k == 0:
        return x.new_empty(2, 0, dtype=torch.int64)
    module, sq_radius = _backend_for(x), squared_radius(max_radius)
    if hasattr(module, "edges"):
        return module.edges(x, k, batch, loop, sq_radius, centre_row)
    index, _ = module.search(x, min(k, len(x)), batch, loop, sq_radius)
    return plain.to_edges(index, loop, centre_row)


def _knn_shapes(x: Tensor, k: int, *_: Any) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape[0], k, dtype=torch.int64), x.new_empty(x.shape[0], k)


def _knn_graph_shape(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(2, torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64)


def _neighbour_argmax(table: Tensor, index: Tensor) -> Tensor:
    return backend("cpu").argmax(table, index)


def _neighbour_argmax_shape(table: Tensor, index: Tensor) -> Tensor:
    return index.new_empty(index.shape[0], table.shape[1])


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(inputs[0], output[0])


def _knn_backward(ctx: Any, _: Tensor, grad: Tensor) -> tuple[Tensor | None, ...]:
    """d|a - b|² = 2 (a - b)(da - db), one column at a time so that nothing is `[N, k, D]`."""
    x, index = ctx.saved_tensors
    own = torch.arange(x.shape[0], device=x.device)
    index, grad = torch.where(index < 0, own[:, None], index), torch.where(index < 0, 0, 2 * grad)
    result = torch.zeros_like(x)
    for neighbour, weight in zip(index.unbind(1), grad.unbind(1), strict=True):
        pull = weight[:, None] * (x - x.index_select(0, neighbour))
        result = (result + pull).index_add(0, neighbour, pull, alpha=-1)
    return result, None, None, None, None


torch.library.impl("lightning_sac::knn", "default", _knn)
torch.library.impl("lightning_sac::knn_graph", "default", _knn_graph)
torch.library.register_fake("lightning_sac::knn", _knn_shapes)
torch.library.register_fake("lightning_sac::knn_graph", _knn_graph_shape)
torch.library.register_autograd("lightning_sac::knn", _knn_backward, setup_context=_save)
torch.library.impl("lightning_sac::neighbour_argmax", "cpu", _neighbour_argmax)
torch.library.register_fake("lightning_sac::neighbour_argmax", _neighbour_argmax_shape)
