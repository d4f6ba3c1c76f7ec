"""What the kernels are built with. All their arrays are contiguous float32."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import numba
import numpy as np
from numba.core import cgutils
from numba.extending import intrinsic
from numpy import float32, int32, ndarray

from lightning_sac.core import jit

kernel = partial(jit.kernel, fastmath={"reassoc", "contract"})
"""Sums may be reordered, which vectorises them. NaN and infinity keep their meaning, for the guard."""
inlined = partial(jit.helper, fastmath={"contract"})
"""For helpers of kernels. Their arithmetic keeps its order."""


def view(tensor: Any, *shape: int) -> ndarray:
    """A tensor's own memory as an array, flat unless a shape is given."""
    return tensor.detach().view(shape or -1).numpy()


class Table:
    """Rows of arrays for one kernel call, since a call for each weight would cost more than the work.

    Attributes:
        cells: `[rows, arrays, 2]`: each array's address and length, which `cell` turns back into it.
    """

    def __init__(self, rows: Iterable[Sequence[ndarray]]) -> None:
        self._alive = list(rows)
        cells = [[(array.ctypes.data, array.size) for array in row] for row in self._alive]
        self.cells = np.array(cells or np.zeros((0, 1, 2)), np.int64)


@intrinsic
def _cell(_: Any, cells: Any, row: Any, column: Any) -> Any:
    kind = numba.float32[::1]

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        def read(cells: ndarray, row: int, column: int) -> tuple[int, int]:
            return cells[row, column, 0], cells[row, column, 1]

        reading = numba.types.UniTuple(numba.int64, 2)(*signature.args)
        address, length = cgutils.unpack_tuple(
            builder, context.compile_internal(builder, read, reading, arguments)
        )
        array, item = context.make_array(kind)(context, builder), context.get_constant(numba.intp, 4)
        data = builder.inttoptr(address, array.data.type)
        context.populate_array(array, data=data, shape=[length], strides=[item], itemsize=item, meminfo=None)
        return array._getvalue()

    return kind(cells, row, column), generate


cell: Any = _cell
"""In a kernel, `cell(cells, row, column)` is that array of a `Table`."""


@inlined
def exp(x: float32) -> float32:
    """`e^x` to float32's precision, in a form that vectorises, which a call to the C library does not.

    It stops falling at `e^-50`: smaller values would lead to subnormal numbers, which are slow to multiply.
    """
    x = float32(-50) if x < float32(-50) else float32(88) if x > float32(88) else x
    whole = np.floor(x * float32(1.442695) + float32(0.5))
    rest = (x - whole * float32(0.693359375)) + whole * float32(2.1219444e-4)  # ln 2 in two parts.
    series = float32(1 / 720) + rest * float32(1 / 5040)
    series = float32(1 / 24) + rest * (float32(1 / 120) + rest * series)
    series = float32(1) + rest * (
        float32(1) + rest * (float32(0.5) + rest * (float32(1 / 6) + rest * series))
    )
    exponent = int32(whole + float32(127)) if x == x else int32(127)
    return series * int32(exponent << 23).view(float32)


@inlined
def tanh(x: float32) -> float32:
    small = exp(float32(-2) * abs(x))
    size = (float32(1) - small) / (float32(1) + small)
    return -size if x < 0 else size
