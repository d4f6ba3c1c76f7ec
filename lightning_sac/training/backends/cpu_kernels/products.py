"""Matrix products for x86 CPUs with AVX2 or AVX-512.

At these sizes BLAS spends much of its time on dispatch and packing, and torch's bfloat16 products round
their sums too. Here the factors may be rounded to bfloat16, while sums and results stay float32.

All memory is given by addresses, and all strides in bytes. A word is a float32, or a pair of bfloat16.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba.core import cgutils
from numba.core.registry import cpu_target
from torch import Tensor

from lightning_sac.core.jit import I32, I64, broadcast, call, instruction, shuffle
from lightning_sac.training.backends.cpu_kernels.compiling import inlined, integers_at, share
from lightning_sac.training.backends.cpu_kernels.helper import Helper

FEATURES = set(cpu_target.target_context.codegen().magic_tuple()[2].split(","))
AVAILABLE = {"+avx2", "+fma"} <= FEATURES
BFLOAT16 = {"+avx512bf16", "+sse4a"} <= FEATURES
"""Only AMD has SSE4a. We have not timed Intel's bfloat16 instruction, so it is left unused."""

LANES, TILE_ROWS = (16, 8) if "+avx512f" in FEATURES else (8, 6)
TILE_COLUMNS = 2 * LANES
"""A tile's sums fill half of the 32 registers of AVX-512, or 12 of the 16 of AVX2."""
WORD = 4
LARGE = 200_000
"""The multiplications from which a second thread gains more than it costs."""

FLOAT, VOID = ir.FloatType(), ir.VoidType()
FLOATS = ir.VectorType(FLOAT, LANES)
INTEGERS = ir.VectorType(I32, LANES)
HALVES = ir.VectorType(ir.IntType(16), 2 * LANES)
_instruction = instruction(lambda *arguments: numba.none(*[numba.int64] * len(arguments)))


def has_own_products() -> bool:
    """With several threads, or on another kind of CPU, torch's BLAS is the better choice."""
    return AVAILABLE and torch.get_num_threads() == 1


def has_fast_bfloat16() -> bool:
    return has_own_products() and BFLOAT16


class Products:
    """Plans products that run one after the other, and so can share their working memory."""

    def __init__(self, helper: Helper) -> None:
        self._helper, self._memory = helper, torch.empty(2, 0)

    def plan(self, a: Tensor, b: Tensor, out: Tensor, bfloat16: bool = False) -> Callable[[], Any]:
        """What computes `out = a @ b` for `[E, M, K]` and `[E, K, N]`. Either factor may be transposed."""
        if not (has_own_products() and _suits_kernel(a, b, out)):
            return partial(torch.bmm, a, b, out=out)
        (members, rows, depth), columns = a.shape, b.shape[2]
        bfloat16 = bfloat16 and BFLOAT16
        panel = (depth + LANES) * TILE_COLUMNS
        needed = panel + ((rows + LANES) * (depth + LANES) if bfloat16 else 0)
        if needed > self._memory.shape[1]:
            self._memory = torch.zeros(2, needed + -needed % LANES, dtype=torch.float32)  # For each thread.
        memory = self._memory
        layouts = [[t.data_ptr(), *(WORD * stride for stride in t.stride())] for t in (a, b, out)]
        sizes, work = [members, rows, depth, columns], [memory.data_ptr(), memory[0, panel:].data_ptr()]
        plan = np.array([*layouts, sizes, [*work, bfloat16, WORD * memory.stride(0)]], np.int64)
        product = self._helper.plan(_multiply, plan[..., None], large=out.numel() * depth >= LARGE)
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


def _multiply(table: int, height: int, first_half: int, end_half: int) -> None:
    """Copy `b` into the first-level cache, a panel of columns at a time, and pass the rows of `a` over it.

    In bfloat16, a word holds the values at `k` and at `k + depth`, where `depth` is half of `K`. Two
    threads share the members, or the rows of a single one.
    """
    plan = integers_at(table, (height, 4))
    members, rows, length, columns = plan[3, 0], plan[3, 1], plan[3, 2], plan[3, 3]
    panel, rounded = plan[4, 0] + first_half * plan[4, 3], plan[4, 1] + first_half * plan[4, 3]
    paired = plan[4, 2]
    lowest, end = (0, 1) if members == 1 else share(members, first_half, end_half)
    top, bottom = share(rows, first_half, end_half) if members == 1 else (0, rows)
    rows = bottom - top
    depth = (length + 1) // 2 if paired else length
    partners = length - depth
    for member in range(lowest, end):
        a, a_stride, a_step = plan[0, 0] + member * plan[0, 1] + top * plan[0, 2], plan[0, 2], plan[0, 3]
        b, b_step, b_stride = plan[1, 0] + member * plan[1, 1], plan[1, 2], plan[1, 3]
        c, c_stride = plan[2, 0] + member * plan[2, 1] + top * plan[2, 2], plan[2, 2]
        if paired:
            a_stride, a_step = _round(a, a_stride, a_step, rows, depth, partners, rounded)
            a = rounded
        for column in range(0, columns, TILE_COLUMNS):
            first, left = b + column * b_stride, columns - column
            _fill_panel(first, b_step, b_stride, left, depth, paired * depth * b_step, partners, panel)
            for row in range(0, rows, TILE_ROWS):
                tile, out = a + row * a_stride, c + row * c_stride + column * WORD
                _multiply_tile(tile, a_stride, a_step, panel, depth, paired, out, c_stride, rows - row, left)


@inlined
def _round(a: int, stride: int, step: int, rows: int, depth: int, partners: int, out: int) -> tuple[int, int]:
    """Write `a` as pairs of bfloat16, transposed if it is. Returns the new stride and step."""
    if step == WORD:
        line = (depth + LANES - 1) // LANES * LANES * WORD
        for row in range(rows):
            for k in range(0, depth, LANES):
                source, target = a + row * stride + k * WORD, out + row * line + k * WORD
                _copy_words(source, depth - k, depth * WORD, partners - k, target)
        return line, WORD
    line = ((rows + LANES - 1) // LANES | 1) * LANES * WORD  # An odd count spreads lines over the cache.
    for k in range(depth):
        for row in range(0, rows, LANES):
            source, target = a + k * step + row * WORD, out + k * line + row * WORD
            _copy_words(source, rows - row, depth * step, rows - row if k < partners else 0, target)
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
                _copy_words(b + k * step + column * WORD, left, partner, left if k < partners else 0, target)
        return
    for column in range(0, min(columns, TILE_COLUMNS), LANES):
        for k in range(0, depth, LANES):
            source, target = b + column * stride + k * WORD, panel + (k * TILE_COLUMNS + column) * WORD
            _transpose_words(source, stride, columns - column, depth - k, partner, partners - k, target)


# The vector instructions. Each argument after the builder is an integer.


@_instruction
def _copy_words(builder: Any, source: Any, count: Any, partner: Any, partners: Any, target: Any) -> None:
    """Write one vector of `_words`."""
    builder.store(_words(builder, source, count, partner, partners), _pointer(builder, target), align=WORD)


@_instruction
def _transpose_words(
    builder: Any, source: Any, stride: Any, rows: Any, count: Any, partner: Any, partners: Any, target: Any
) -> None:
    """Write a square of `_words`, transposed, into rows of `TILE_COLUMNS`."""
    square = [_words(builder, row, count, partner, partners) for row in _rows(builder, source, stride, rows)]
    distance = 1
    while distance < LANES:  # Swap the blocks beside the diagonal, from the smallest size up.
        upper = [LANES + lane - distance if lane & distance else lane for lane in range(LANES)]
        lower = [LANES + lane if lane & distance else lane + distance for lane in range(LANES)]
        for row in (row for row in range(LANES) if not row & distance):
            both = square[row], square[row + distance]
            square[row], square[row + distance] = (shuffle(builder, *both, half) for half in (upper, lower))
        distance *= 2
    for row, vector in enumerate(square):
        builder.store(vector, _pointer(builder, target, row * TILE_COLUMNS), align=WORD)


@_instruction
def _multiply_tile(
    builder: Any, a: Any, a_stride: Any, a_step: Any, panel: Any, depth: Any, paired: Any,
    c: Any, c_stride: Any, rows: Any, columns: Any,
) -> None:  # fmt: skip
    """`c = a panel` for up to `TILE_ROWS` by `TILE_COLUMNS` values. `panel` is `[depth, TILE_COLUMNS]`."""
    sums = [[cgutils.alloca_once_value(builder, FLOATS(None)) for _ in range(2)] for _ in range(TILE_ROWS)]
    starts = _rows(builder, a, a_stride, rows, TILE_ROWS)

    def accumulate(add: Callable[..., Any]) -> None:
        with cgutils.for_range(builder, depth) as loop:
            line = builder.add(panel, builder.mul(loop.index, I64(TILE_COLUMNS * WORD)))
            right = [builder.load(_pointer(builder, line, first), align=WORD) for first in (0, LANES)]
            for start, row_sums in zip(starts, sums, strict=True):
                address = builder.add(start, builder.mul(loop.index, a_step))
                left = broadcast(builder, builder.load(builder.inttoptr(address, FLOAT.as_pointer())), LANES)
                for total, vector in zip(row_sums, right, strict=True):
                    builder.store(add(builder, left, vector, builder.load(total)), total)

    with builder.if_else(builder.icmp_signed("!=", paired, I64(0))) as (pairs, singles):
        with pairs:
            accumulate(_add_pair_products if BFLOAT16 else _add_products)
        with singles:
            accumulate(_add_products)
    targets = _rows(builder, c, c_stride, rows, TILE_ROWS)
    stores = [
        (builder.load(total), _pointer(builder, target, first), first)
        for target, row_sums in zip(targets, sums, strict=True)
        for first, total in zip((0, LANES), row_sums, strict=True)
    ]
    with builder.if_else(builder.icmp_signed(">=", columns, I64(TILE_COLUMNS))) as (whole, partial):
        with whole:  # A masked store is slow on AMD with AVX2.
            for vector, pointer, _ in stores:
                builder.store(vector, pointer, align=WORD)
        with partial:
            for vector, pointer, first in stores:
                mask = _first_lanes(builder, builder.sub(columns, I64(first)))
                call(builder, f"masked.store.v{LANES}f32.p0", VOID, vector, pointer, I32(WORD), mask)


def _words(builder: Any, source: Any, count: Any, partner: Any, partners: Any) -> Any:
    """`count` floats, then zeros. With a `partner`, each is paired with the float so many bytes further on.

    Only the first `partners` have one, and the others are paired with zero.
    """
    floats = _load(builder, source, count)
    if not BFLOAT16:
        return floats
    result = cgutils.alloca_once_value(builder, floats)
    with builder.if_then(builder.icmp_signed("!=", partner, I64(0))):
        others = _load(builder, builder.add(source, partner), partners)
        halves = call(builder, "x86.avx512bf16.cvtne2ps2bf16.512", HALVES, others, floats)
        order = [lane + first for lane in range(LANES) for first in (0, LANES)]
        builder.store(builder.bitcast(shuffle(builder, halves, halves, order), FLOATS), result)
    return builder.load(result)


def _add_products(builder: Any, left: Any, right: Any, total: Any) -> Any:
    return call(builder, f"fma.v{LANES}f32", FLOATS, left, right, total)


def _add_pair_products(builder: Any, left: Any, right: Any, total: Any) -> Any:
    pairs = (builder.bitcast(vector, INTEGERS) for vector in (left, right))
    return call(builder, "x86.avx512bf16.dpbf16ps.512", FLOATS, total, *pairs)


def _rows(builder: Any, first: Any, stride: Any, present: Any, wanted: int = LANES) -> list[Any]:
    """The addresses of rows. The last that is present stands in for those after it."""
    last = builder.sub(present, I64(1))
    numbers = (builder.select(builder.icmp_signed("<", I64(n), last), I64(n), last) for n in range(wanted))
    return [builder.add(first, builder.mul(number, stride)) for number in numbers]


def _load(builder: Any, address: Any, count: Any) -> Any:
    arguments = _pointer(builder, address), I32(WORD), _first_lanes(builder, count), FLOATS(None)
    return call(builder, f"masked.load.v{LANES}f32.p0", FLOATS, *arguments)


def _first_lanes(builder: Any, count: Any) -> Any:
    counts = broadcast(builder, builder.trunc(count, I32), LANES)
    return builder.icmp_signed("<", INTEGERS(list(range(LANES))), counts)


def _pointer(builder: Any, address: Any, words: int = 0) -> Any:
    return builder.inttoptr(builder.add(address, I64(words * WORD)), FLOATS.as_pointer())
