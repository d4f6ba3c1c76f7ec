"""A vector of 16 lanes for numba code.

LLVM's auto-vectoriser gives up on the search's short loops, so they are written with explicit
vectors. These are plain LLVM vectors, which it maps to whatever the CPU has (AVX-512, AVX2, NEON).
An array that holds vectors is C-contiguous with a last axis of `LANES`; nothing checks bounds.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

from lightning_sac.core.jit import I32, I64, broadcast, instruction

LANES = 16


class Vector(types.Type):
    """`LANES` values of one dtype; supports `+ - *` (floats), `< <= == !=` and `& |` (masks)."""

    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(name=f"Vector({dtype})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        lane = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(lane, LANES))


def _define_operator(op: Any, emit: Callable[..., Any], result: Vector | None = None) -> None:
    """For two vectors of one dtype. By default, the result is of that dtype too."""

    def result_type(a: Any, b: Any) -> Vector | None:
        return (result or a) if isinstance(a, Vector) and a == b else None

    type_callable(op)(lambda context: result_type)
    lower_builtin(op, Vector, Vector)(lambda context, builder, signature, values: emit(builder, *values))


def _compare(symbol: str, builder: Any, a: Any, b: Any) -> Any:
    is_integer = isinstance(a.type.element, ir.IntType)
    return (builder.icmp_signed if is_integer else builder.fcmp_ordered)(symbol, a, b)


_define_operator(operator.add, ir.IRBuilder.fadd)
_define_operator(operator.sub, ir.IRBuilder.fsub)
_define_operator(operator.mul, ir.IRBuilder.fmul)
_define_operator(operator.and_, ir.IRBuilder.and_)
_define_operator(operator.or_, ir.IRBuilder.or_)
for op, symbol in {operator.lt: "<", operator.le: "<=", operator.eq: "==", operator.ne: "!="}.items():
    _define_operator(op, partial(_compare, symbol), Vector(types.boolean))


class _VolatileStore(ir.StoreInstr):
    """Keeps LLVM from turning `a[i] = minimum(b, a[i])` into a masked store, slow on AMD with AVX2.

    llvmlite has no option for the keyword.
    """

    def descr(self, buf: list[str]) -> None:
        super().descr(buf)
        buf[-1] = buf[-1].replace("store ", "store volatile ", 1)


def _row_pointer(builder: Any, array: Any, row: Any) -> Any:
    first = builder.gep(array.data, [builder.mul(row, I64(LANES))])
    return builder.bitcast(first, ir.VectorType(array.data.type.pointee, LANES).as_pointer())


@instruction(lambda array, row: Vector(array.dtype)(array, types.int64))
def load(builder: Any, array: Any, row: Any) -> Any:
    """`array[row, :]` of a `[rows, LANES]` array."""
    return builder.load(_row_pointer(builder, array, row), align=4)


@instruction(lambda array, row, vector: types.none(array, types.int64, Vector(array.dtype)))
def store(builder: Any, array: Any, row: Any, vector: Any) -> None:
    """`array[row, :] = vector`."""
    builder.store(vector, _row_pointer(builder, array, row), align=4).__class__ = _VolatileStore


@instruction(lambda vector: Vector(types.float64)(vector))
def widen(builder: Any, vector: Any) -> Any:
    """A vector of floats as float64."""
    return builder.fpext(vector, ir.VectorType(ir.DoubleType(), LANES))


@instruction(lambda array, rows, column: Vector(array.dtype)(array, rows, types.int64))
def gather(builder: Any, array: Any, rows: Any, column: Any) -> Any:
    """`array[rows, column]` for a vector of rows."""
    width, first = builder.extract_value(array.shape, 1), builder.gep(array.data, [column])
    result = ir.VectorType(array.data.type.pointee, LANES)(ir.Undefined)
    for lane in map(I32, range(LANES)):
        row = builder.sext(builder.extract_element(rows, lane), I64)
        value = builder.load(builder.gep(first, [builder.mul(row, width)]))
        result = builder.insert_element(result, value, lane)
    return result


@instruction(lambda value, like: Vector(like.dtype)(like.dtype, like))
def splat(builder: Any, value: Any, like: Any) -> Any:
    """`value` in every lane, in the dtype of the array or vector `like`."""
    return broadcast(builder, value, LANES)


@instruction(lambda mask, a, b: a(mask, a, a))
def where(builder: Any, mask: Any, a: Any, b: Any) -> Any:
    """`a` in the lanes where `mask` holds, else `b`."""
    return builder.select(mask, a, b)


@instruction(lambda a, b: a(a, a))
def minimum(builder: Any, a: Any, b: Any) -> Any:
    """The smaller of each lane; `b` if either is NaN."""
    return builder.select(_compare("<", builder, a, b), a, b)


@instruction(lambda a, b: a(a, a))
def maximum(builder: Any, a: Any, b: Any) -> Any:
    """The larger of each lane; `b` if either is NaN."""
    return builder.select(_compare(">", builder, a, b), a, b)


@instruction(lambda total, a: a(a, a))
def add_square(builder: Any, total: Any, a: Any) -> Any:
    """`total + a * a`, fused where the CPU can."""
    return builder.fadd(total, builder.fmul(a, a, flags=["contract"]), flags=["contract"])


@instruction(lambda mask: types.int64(mask))
def bits(builder: Any, mask: Any) -> Any:
    """A mask as an integer with one bit for each lane."""
    return builder.zext(builder.bitcast(mask, ir.IntType(LANES)), I64)


@instruction(lambda value: types.uint64(types.int64))
def lowest_bit(builder: Any, value: Any) -> Any:
    """The position of the lowest set bit of a non-zero integer."""
    return builder.cttz(value, cgutils.true_bit)


@instruction(lambda value: types.int64(types.int64))
def count_bits(builder: Any, value: Any) -> Any:
    """The number of set bits."""
    return builder.ctpop(value)
