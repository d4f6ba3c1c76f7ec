"""The kernels between two matrix products of a network."""

import numpy as np
from numpy import float32, ndarray

from lightning_sac.training.backends.cpu_kernels.compiling import cell, kernel


@kernel
def affine(
    x: ndarray, y: ndarray, gain: ndarray, bias: ndarray, mean: ndarray, variance: ndarray,
    eps: float32, floor: float32, measure: bool,
) -> None:  # fmt: skip
    """`y = max(gain (x - mean) / sqrt(variance + eps) + bias, floor)` on rows `[R, B]`.

    With `measure`, `mean` and `variance` are first set to those of each row.
    """
    rows, size = x.shape
    for r in range(rows):
        if measure:
            total = squares = float32(0)
            for b in range(size):
                total += x[r, b]
            center = total / float32(size)
            for b in range(size):
                squares += (x[r, b] - center) * (x[r, b] - center)
            mean[r], variance[r] = center, squares / float32(size)
        center, scale, shift = mean[r], gain[r] / np.sqrt(variance[r] + eps), bias[r]
        for b in range(size):
            value = (x[r, b] - center) * scale + shift
            y[r, b] = floor if value < floor else value


@kernel
def affine_backward(
    x: ndarray, y: ndarray, gain: ndarray, bias: ndarray, mean: ndarray, variance: ndarray,
    eps: float32, floor: float32, measure: bool, gain_gradient: ndarray, bias_gradient: ndarray,
) -> None:  # fmt: skip
    """Given the gradient of `affine`'s output in `y`, replace `x` by its own.

    Let `g` be that gradient where the output was above the floor, and `u = (x - mean) / sigma`. Then
    `dbias = sum g`, `dgain = sum g u`, and `dx = (gain / sigma) (g - (dbias + u dgain) / B)`. The terms
    over `B` are the paths through the batch's statistics, so they need `measure`.
    """
    rows, size = x.shape
    for r in range(rows):
        center, inverse, shift = mean[r], float32(1) / np.sqrt(variance[r] + eps), bias[r]
        scale = gain[r] * inverse
        total = weighted = float32(0)
        for b in range(size):
            g, centered = y[r, b], x[r, b] - center
            g = g if centered * scale + shift > floor else float32(0)
            total += g
            weighted += g * centered
        gain_gradient[r], bias_gradient[r] = weighted * inverse, total
        share = float32(measure) / float32(size)
        offset, slope = total * share, weighted * inverse * inverse * share
        for b in range(size):
            g, centered = y[r, b], x[r, b] - center
            g = g if centered * scale + shift > floor else float32(0)
            x[r, b] = scale * (g - offset - centered * slope)


@kernel
def track(cells: ndarray, unbias: float32, momentum: float32) -> None:
    """Note how running statistics would move. A row has two triples of measured, running and change."""
    for row in range(len(cells)):
        for first, factor in ((0, float32(1)), (3, unbias)):
            measured, running = cell(cells, row, first), cell(cells, row, first + 1)
            change = cell(cells, row, first + 2)
            for i in range(len(change)):
                change[i] = momentum * (factor * measured[i] - running[i])
