"""Matrix products on one thread.

At these sizes BLAS spends much of its time on dispatch and packing, and torch's bfloat16 products round
their sums too. Here the factors may be rounded to bfloat16, while sums and results stay float32.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from lightning_sac.training.backends.cpu_kernels import vectors
from lightning_sac.training.backends.cpu_kernels.compiling import inlined, kernel
from lightning_sac.training.backends.cpu_kernels.vectors import (
    LANES,
    TILE_COLUMNS,
    TILE_ROWS,
    WORD,
    copy_words,
    multiply_tile,
    transpose_words,
)


def has_own_products() -> bool:
    """With several threads, or on another kind of CPU, torch's BLAS is the better choice."""
    return vectors.AVAILABLE and torch.get_num_threads() == 1


def has_fast_bfloat16() -> bool:
    return has_own_products() and vectors.BFLOAT16


class Products:
    """Plans products that run one after the other, and so can share their working memory."""

    def __init__(self) -> None:
        self._memory: list[Tensor] = [torch.empty(0)]

    def plan(self, a: Tensor, b: Tensor, out: Tensor, bfloat16: bool = False) -> Callable[[], Any]:
        """What computes `out = a @ b` for `[E, M, K]` and `[E, K, N]`. Either factor may be transposed."""
        if not (has_own_products() and _suits_kernel(a, b, out)):
            return partial(torch.bmm, a, b, out=out)
        (members, rows, depth), columns = a.shape, b.shape[2]
        bfloat16 = bfloat16 and vectors.BFLOAT16
        panel = (depth + LANES) * TILE_COLUMNS
        needed = panel + ((rows + LANES) * (depth + LANES) if bfloat16 else 0)
        if needed > len(self._memory[-1]):
            self._memory.append(torch.zeros(needed, dtype=torch.float32))
        memory = self._memory[-1]
        places = [[t.data_ptr(), *(WORD * stride for stride in t.stride())] for t in (a, b, out)]
        sizes, work = [members, rows, depth, columns], [memory.data_ptr(), memory[panel:].data_ptr()]
        product = partial(_multiply, np.array([*places, sizes, [*work, bfloat16, 0]], np.int64))
        vars(product).update(alive=(a, b, out, memory))  # The plan holds only their addresses.
        return product


def _suits_kernel(a: Tensor, b: Tensor, out: Tensor) -> bool:
    """The kernel checks no address. Torch takes any other layout, and raises if the shapes do not fit."""
    (members, rows, depth), columns = a.shape, b.shape[2]
    return (
        (b.shape, out.shape) == ((members, depth, columns), (members, rows, columns))
        and all(tensor.is_cpu and tensor.dtype == torch.float32 for tensor in (a, b, out))
        and 1 in a.stride()[1:]
        and 1 in b.stride()[1:]
        and out.stride(2) == 1
    )


@kernel
def _multiply(plan: ndarray) -> None:
    """Copy `b` into the first-level cache, a panel of columns at a time, and pass the rows of `a` over it.

    In bfloat16, a word holds the values at `k` and at `k + depth`, where `depth` is half of `K`.
    """
    members, rows, length, columns = plan[3, 0], plan[3, 1], plan[3, 2], plan[3, 3]
    panel, rounded, paired = plan[4, 0], plan[4, 1], plan[4, 2]
    depth = (length + 1) // 2 if paired else length
    partners = length - depth
    for member in range(members):
        a, a_stride, a_step = plan[0, 0] + member * plan[0, 1], plan[0, 2], plan[0, 3]
        b, b_step, b_stride = plan[1, 0] + member * plan[1, 1], plan[1, 2], plan[1, 3]
        c, c_stride = plan[2, 0] + member * plan[2, 1], plan[2, 2]
        if paired:
            a_stride, a_step = _round(a, a_stride, a_step, rows, depth, partners, rounded)
            a = rounded
        for column in range(0, columns, TILE_COLUMNS):
            first, left = b + column * b_stride, columns - column
            _fill_panel(first, b_step, b_stride, left, depth, paired * depth * b_step, partners, panel)
            for row in range(0, rows, TILE_ROWS):
                own, target = a + row * a_stride, c + row * c_stride + column * WORD
                multiply_tile(
                    (own, a_stride, a_step, panel, depth, paired, target, c_stride, rows - row, left)
                )


@inlined
def _round(a: int, stride: int, step: int, rows: int, depth: int, partners: int, out: int) -> tuple[int, int]:
    """Write `a` as pairs of bfloat16, transposed if it is. Returns the new stride and step."""
    if step == WORD:
        line = (depth + LANES - 1) // LANES * LANES * WORD
        for row in range(rows):
            for k in range(0, depth, LANES):
                source, target = a + row * stride + k * WORD, out + row * line + k * WORD
                copy_words((source, depth - k, depth * WORD, partners - k, target))
        return line, WORD
    line = ((rows + LANES - 1) // LANES | 1) * LANES * WORD  # An odd count spreads lines over the cache.
    for k in range(depth):
        for row in range(0, rows, LANES):
            source, target = a + k * step + row * WORD, out + k * line + row * WORD
            copy_words((source, rows - row, depth * step, rows - row if k < partners else 0, target))
    return WORD, line


@inlined
def _fill_panel(
    b: int, step: int, stride: int, columns: int, depth: int, partner: int, partners: int, panel: int
) -> None:
    """Write the first columns of `b` as `[depth, TILE_COLUMNS]`."""
    if stride == WORD:
        for k in range(depth):
            for column in range(0, TILE_COLUMNS, LANES):
                left, target = columns - column, panel + (k * TILE_COLUMNS + column) * WORD
                copy_words((b + k * step + column * WORD, left, partner, left if k < partners else 0, target))
        return
    for column in range(0, min(columns, TILE_COLUMNS), LANES):
        for k in range(0, depth, LANES):
            source, target = b + column * stride + k * WORD, panel + (k * TILE_COLUMNS + column) * WORD
            transpose_words((source, stride, columns - column, depth - k, partner, partners - k, target))
