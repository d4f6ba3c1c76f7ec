"""How the numba kernels are compiled. Importing numba takes a while, so only kernels import this file.

numba's disk cache notices edits to a kernel's own file only. After changing a helper or an instruction in
another file, delete `__pycache__`.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

I32, I64 = ir.IntType(32), ir.IntType(64)
# The kernels allocate nothing, so they need no reference counting (`_nrt`), which would cost an
# atomic operation for every array passed to a helper.
_OPTIONS: dict[str, Any] = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}


def kernel(function: Callable[..., Any], **options: Any) -> Any:
    """Compile a function that Python calls, on first use. It is cached if there is anywhere to write."""
    compiled: Any = numba.njit(**_OPTIONS, **options)(function)
    with contextlib.suppress(RuntimeError):
        compiled.enable_caching()
    return compiled


def callback(function: Callable[..., Any], signature: Any, **options: Any) -> Any:
    """Compile a function now, for kernels to call by its `address`."""
    options = _OPTIONS | options | {"no_cfunc_wrapper": False}
    decorator = functools.partial(numba.cfunc, signature, **options)
    with contextlib.suppress(RuntimeError):
        return decorator(cache=True)(function)
    return decorator()(function)


def helper(function: Callable[..., Any], **options: Any) -> Any:
    """Compile a function that only kernels call, and that is inlined into them."""
    options |= {"forceinline": True, "no_cpython_wrapper": True}
    return numba.njit(**_OPTIONS, **options)(function)


def instruction(signature: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    """Decorates `emit(builder, *values)`, which writes LLVM code. A kernel calls it without the builder.

    `signature` takes the numba types of the arguments. An array's value has the fields `data` and `shape`.
    """

    def decorate(emit: Callable[..., Any]) -> Any:
        def generate(context: Any, builder: Any, typed: Any, values: Any) -> Any:
            unpacked = [
                context.make_helper(builder, kind, value) if isinstance(kind, numba.types.Array) else value
                for kind, value in zip(typed.args, values, strict=True)
            ]
            return emit(builder, *unpacked)

        return intrinsic(functools.wraps(emit)(lambda _, *kinds: (signature(*kinds), generate)))

    return decorate


def call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    """Emit a call of one of LLVM's own functions."""
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}"), arguments)


def shuffle(builder: Any, first: Any, second: Any, order: list[int]) -> Any:
    """Emit the vector of the lanes in `order`. Those of `second` are numbered after those of `first`."""
    return builder.shuffle_vector(first, second, ir.VectorType(I32, len(order))(order))


def broadcast(builder: Any, value: Any, lanes: int) -> Any:
    """Emit a vector with `value` in every lane."""
    vector = builder.insert_element(ir.VectorType(value.type, lanes)(None), value, I32(0))
    return shuffle(builder, vector, vector, [0] * lanes)
