"""Pool the features of each point's neighbours."""

import torch
from torch import Tensor

from lightning_sac.errors import UsageError
from lightning_sac.knn.checks import describe
from lightning_sac.knn.search import backend

_ARGMAX = "lightning_sac::neighbour_argmax"
torch.library.define(_ARGMAX, "(Tensor table, Tensor index) -> Tensor")
torch.library.impl(_ARGMAX, "cpu", lambda table, index: backend("cpu").argmax(table, index))
torch.library.register_fake(_ARGMAX, lambda table, index: index.new_empty(index.shape[0], table.shape[1]))


def aggregate(features: Tensor, index: Tensor, reduce: str = "max") -> Tensor:
    """The max, mean or sum of the features that each row of `index` names.

    No `[N, k, F]` tensor is built or kept for the backward pass.

    Args:
        features: `[N, F]`, or `[B, P, F]` for padded clouds.
        index: `[M, k]` from `knn`, or `[B, P, k]` from `knn_padded`. Entries of -1 are skipped.
        reduce: `"max"`, `"mean"` or `"sum"`. The gradient of a tied maximum goes to the first column.

    Returns:
        `[M, F]` or `[B, P, F]`, differentiable in `features`; zeros for a point without neighbours.
    """
    _check(features, index, reduce)
    shape = (*index.shape[:-1], features.shape[-1])
    if 0 in (*index.shape, *features.shape):
        return features.new_zeros(shape) + features[:0].sum()  # zeros that stay in the autograd graph
    is_real = (index >= 0).flatten(0, -2)
    index = index.long()
    if features.dim() == 3:
        offsets = torch.arange(features.shape[0], device=index.device) * features.shape[1]
        features, index = features.flatten(0, 1), (index + offsets[:, None, None]).flatten(0, 1)

    # Missing neighbours point at an extra row of zeros, in front.
    table = torch.nn.functional.pad(features, (0, 0, 1, 0))
    index = (index + 1) * is_real
    if reduce == "max":
        # Zeros would spoil a maximum, so a real neighbour stands in wherever there is one.
        index = torch.where(is_real, index, index.gather(1, is_real.int().argmax(1, keepdim=True)))
    if torch.compiler.is_exporting():
        pooled = _by_column(table, index, reduce)  # ONNX turns embedding_bag into a loop over points
    elif reduce == "max" and table.device.type == "cpu":
        pooled = table.gather(0, torch.ops.lightning_sac.neighbour_argmax(table.detach(), index))
    else:
        pooled = torch.nn.functional.embedding_bag(index, table, mode="max" if reduce == "max" else "sum")
    if reduce == "mean":
        pooled = pooled / is_real.sum(1, keepdim=True).clamp(min=1)
    return pooled.reshape(shape)


def _by_column(table: Tensor, index: Tensor, reduce: str) -> Tensor:
    first, *others = index.unbind(1)
    pooled = table.index_select(0, first)
    for column in others:
        values = table.index_select(0, column)
        pooled = torch.maximum(pooled, values) if reduce == "max" else pooled + values
    return pooled


def _check(features: Tensor, index: Tensor, reduce: str) -> None:
    if reduce not in ("max", "mean", "sum"):
        raise UsageError(f"reduce must be 'max', 'mean' or 'sum', got {reduce!r}.")
    if not (isinstance(features, Tensor) and features.is_floating_point() and features.dim() in (2, 3)):
        raise UsageError(f"features must be a float tensor [N, F] or [B, P, F], got {describe(features)}.")
    if not (
        isinstance(index, Tensor)
        and index.dtype in (torch.int32, torch.int64)
        and (index.dim(), index.device) == (features.dim(), features.device)
        and index.shape[:-2] == features.shape[:-2]
    ):
        raise UsageError(
            f"index must be the indices from knn or knn_padded that go with {describe(features)}, "
            f"got {describe(index)}."
        )
    if not torch.compiler.is_compiling() and index.numel() and index.max() >= features.shape[-2]:
        raise UsageError(f"index names point {index.max()}, but features has only {features.shape[-2]}.")
