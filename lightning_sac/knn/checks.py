"""Argument checks shared by the kNN functions."""

from numbers import Integral, Real

import torch
from torch import Tensor

from lightning_sac.errors import UsageError


def describe(value: object) -> str:
    """Name a wrong argument in an error message."""
    if isinstance(value, Tensor):
        return f"a {value.dtype} tensor of shape {list(value.shape)} on {value.device}"
    return f"a {type(value).__name__}"


def check_search(x: Tensor, axes: str, k: int, max_radius: float | None, batch: Tensor | None = None) -> None:
    """Check the arguments that every search takes; `axes` has a letter for each axis of `x`."""
    if not isinstance(x, Tensor) or x.dim() != len(axes) or x.shape[-1] == 0 or x.is_complex():
        raise UsageError(
            f"x must be a real tensor of shape [{', '.join(axes)}] with D >= 1, got {describe(x)}."
        )
    if isinstance(k, bool) or not isinstance(k, Integral | torch.SymInt) or k < 0:
        raise UsageError(f"k must be a non-negative integer, got {k!r}.")
    if max_radius is not None and not (isinstance(max_radius, Real) and max_radius >= 0):
        raise UsageError(f"max_radius must be a non-negative number or None, got {max_radius!r}.")
    if batch is None:
        return
    fits = isinstance(batch, Tensor) and batch.shape == x.shape[:1] and batch.device == x.device
    if not fits or batch.is_floating_point() or batch.is_complex() or batch.dtype == torch.bool:
        raise UsageError(
            f"batch must be an integer tensor of shape [{len(x)}] on {x.device}, one cloud id for "
            f"each point, got {describe(batch)}."
        )


def refuse_non_finite(x: Tensor) -> None:
    """Raise if a coordinate is NaN or infinite, naming the first such point."""
    is_bad = ~x.isfinite().all(-1)
    if is_bad.any():
        *cloud, row = is_bad.nonzero()[0].tolist()
        point = f"row {row} of cloud {cloud[0]}" if cloud else f"row {row}"
        raise UsageError(f"x has a NaN or infinite coordinate in {point}. Remove or replace such points.")
