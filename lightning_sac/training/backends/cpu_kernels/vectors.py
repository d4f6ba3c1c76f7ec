"""The vector instructions of `products.py`, for x86 CPUs with AVX2 or AVX-512.

All memory is given by addresses, and all strides in bytes. A word is a float32, or a pair of bfloat16.
numba's disk cache does not notice edits to this file: delete `__pycache__` after changing it.
"""

from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic

FEATURES = set(cpu_target.target_context.codegen().magic_tuple()[2].split(","))
AVAILABLE = {"+avx2", "+fma"} <= FEATURES
BFLOAT16 = {"+avx512bf16", "+sse4a"} <= FEATURES
"""Only AMD has SSE4a. We have not timed Intel's bfloat16 instruction, so it is left unused."""

LANES, TILE_ROWS = (16, 8) if "+avx512f" in FEATURES else (8, 6)
TILE_COLUMNS = 2 * LANES
"""A tile's sums fill half of the 32 registers of AVX-512, or 12 of the 16 of AVX2."""
WORD = 4

I32, I64, FLOAT = ir.IntType(32), ir.IntType(64), ir.FloatType()
FLOATS = ir.VectorType(FLOAT, LANES)
INTEGERS = ir.VectorType(I32, LANES)
HALVES = ir.VectorType(ir.IntType(16), 2 * LANES)


def instruction(emit: Callable[..., None]) -> Any:
    """`emit(builder, *integers)` writes LLVM code, and a kernel runs it as `emit((*integers,))`."""

    def typed(_: Any, arguments: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
            emit(builder, *cgutils.unpack_tuple(builder, values[0]))

        return numba.types.none(numba.types.UniTuple(numba.int64, len(arguments))), generate

    return intrinsic(typed)


@instruction
def copy_words(builder: Any, source: Any, count: Any, partner: Any, partners: Any, target: Any) -> None:
    """Write one vector of `_words`."""
    builder.store(_words(builder, source, count, partner, partners), _pointer(builder, target), align=WORD)


@instruction
def transpose_words(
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
            square[row], square[row + distance] = (_shuffle(builder, *both, half) for half in (upper, lower))
        distance *= 2
    for row, vector in enumerate(square):
        builder.store(vector, _pointer(builder, target, row * TILE_COLUMNS), align=WORD)


@instruction
def multiply_tile(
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
            for start, own in zip(starts, sums, strict=True):
                address = builder.add(start, builder.mul(loop.index, a_step))
                left = _splat(builder, builder.load(builder.inttoptr(address, FLOAT.as_pointer())))
                for total, vector in zip(own, right, strict=True):
                    builder.store(add(builder, left, vector, builder.load(total)), total)

    with builder.if_else(builder.icmp_signed("!=", paired, I64(0))) as (pairs, singles):
        with pairs:
            accumulate(_add_pair_products if BFLOAT16 else _add_products)
        with singles:
            accumulate(_add_products)
    targets = _rows(builder, c, c_stride, rows, TILE_ROWS)
    places = [
        (builder.load(total), _pointer(builder, target, first), first)
        for target, own in zip(targets, sums, strict=True)
        for first, total in zip((0, LANES), own, strict=True)
    ]
    with builder.if_else(builder.icmp_signed(">=", columns, I64(TILE_COLUMNS))) as (whole, partial):
        with whole:  # A masked store is slow on AMD with AVX2.
            for vector, pointer, _ in places:
                builder.store(vector, pointer, align=WORD)
        with partial:
            for vector, pointer, first in places:
                mask = _first_lanes(builder, builder.sub(columns, I64(first)))
                _call(
                    builder, f"masked.store.v{LANES}f32.p0", ir.VoidType(), vector, pointer, I32(WORD), mask
                )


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
        halves = _call(builder, "x86.avx512bf16.cvtne2ps2bf16.512", HALVES, others, floats)
        order = [lane + first for lane in range(LANES) for first in (0, LANES)]
        builder.store(builder.bitcast(_shuffle(builder, halves, halves, order), FLOATS), result)
    return builder.load(result)


def _add_products(builder: Any, left: Any, right: Any, total: Any) -> Any:
    return _call(builder, f"fma.v{LANES}f32", FLOATS, left, right, total)


def _add_pair_products(builder: Any, left: Any, right: Any, total: Any) -> Any:
    pairs = (builder.bitcast(vector, INTEGERS) for vector in (left, right))
    return _call(builder, "x86.avx512bf16.dpbf16ps.512", FLOATS, total, *pairs)


def _rows(builder: Any, first: Any, stride: Any, present: Any, wanted: int = LANES) -> list[Any]:
    """The addresses of rows. The last that is present stands in for those after it."""
    last = builder.sub(present, I64(1))
    numbers = (builder.select(builder.icmp_signed("<", I64(n), last), I64(n), last) for n in range(wanted))
    return [builder.add(first, builder.mul(number, stride)) for number in numbers]


def _load(builder: Any, address: Any, count: Any) -> Any:
    arguments = _pointer(builder, address), I32(WORD), _first_lanes(builder, count), FLOATS(None)
    return _call(builder, f"masked.load.v{LANES}f32.p0", FLOATS, *arguments)


def _first_lanes(builder: Any, count: Any) -> Any:
    return builder.icmp_signed("<", INTEGERS(list(range(LANES))), _splat(builder, builder.trunc(count, I32)))


def _pointer(builder: Any, address: Any, words: int = 0) -> Any:
    return builder.inttoptr(builder.add(address, I64(words * WORD)), FLOATS.as_pointer())


def _splat(builder: Any, value: Any) -> Any:
    vector = builder.insert_element(ir.VectorType(value.type, LANES)(None), value, I32(0))
    return _shuffle(builder, vector, vector, [0] * LANES)


def _shuffle(builder: Any, first: Any, second: Any, order: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(I32, len(order))(order))


def _call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}"), arguments)
