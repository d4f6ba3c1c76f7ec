"""What "near" means, for every backend.

Neighbours are ranked by `sum((a - b) ** 2)` in float64, summed axis by axis, and then by index.
The faster expansion `|a|² + |b|² - 2ab` cancels badly far from the origin, so nothing uses it.
"""

import math

import torch
from torch import Tensor

from lightning_sac.core.devices import dtype_on


def exact_dtype(x: Tensor) -> torch.dtype:
    """The dtype in which distances are ranked. Apple's GPUs have no float64."""
    return dtype_on(x.device, torch.float64)


def distance_dtype(x: Tensor) -> torch.dtype:
    """The dtype of the returned distances: float32 or better, since half precision overflows."""
    holds_in_float32 = x.is_floating_point() and x.dtype != torch.float64
    return torch.float32 if holds_in_float32 else exact_dtype(x)


def prepare(x: Tensor, cosine: bool) -> Tensor:
    """The points whose Euclidean distances are wanted, in float32 or float64."""
    if not cosine:
        return x.to(distance_dtype(x))
    x = x.to(exact_dtype(x))
    largest = x.detach().abs().amax(-1, keepdim=True)  # dividing by it keeps the norm in range
    is_zero = largest == 0
    # A zero vector has no direction. An axis of its own puts it at right angles to all others.
    x = torch.cat([x / largest.masked_fill(is_zero, 1), is_zero.to(x.dtype)], -1)
    return x / (x * x).sum(-1, keepdim=True).sqrt()


def squared_radius(max_radius: float | None) -> float:
    """The largest squared distance whose root is within the radius.

    Plain squaring would not be inclusive: `math.sqrt(3) ** 2 < 3`.
    """
    if max_radius is None:
        return math.inf
    square = float(max_radius) * float(max_radius)
    while 0 < square < math.inf and math.sqrt(math.nextafter(square, math.inf)) <= max_radius:
        square = math.nextafter(square, math.inf)
    return square


def rounding_margin(x: Tensor) -> tuple[float, float]:
    """`(scale, slack)`: a point measured beyond `d * scale + slack` is truly farther than `d`.

    This lets the kernels discard points in `x`'s own precision. A sum of D squared differences is
    off by at most `(D + 2) * eps / 2` of itself, plus what underflows. Two such sums are compared,
    and the bound is doubled to cover the rounding of the test itself.
    """
    info, dims = torch.finfo(x.dtype), x.shape[-1]
    return 1 + 2 * (dims + 2) * info.eps, 4 * dims * info.tiny
