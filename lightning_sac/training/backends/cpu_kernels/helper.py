"""A second thread that takes half of each large operation, while a core is idle.

An operation is a function `(table, rows, first, end)` that computes the halves from `first` to `end` of its
work. Each result has the same sums whoever computes it, so the machine's load never changes a seed's run.
A half takes microseconds, which is less than waking a thread does, so the threads spin on shared memory.
"""

import functools
import os
import threading
import time
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
import psutil
from llvmlite import ir
from numpy import ndarray

from lightning_sac.core.jit import I64, call, instruction
from lightning_sac.training.backends.cpu_kernels.compiling import OPERATION, compile_operation, kernel

STATE, FUNCTION, TABLE, ROWS, SERVING = 0, 1, 2, 3, 16
"""The places on the board that both threads see."""
DONE, OFFERED, TAKEN = 0, 1, 2
TURN = 300_000_000
"""Clock cycles, about a tenth of a second, after which the helper checks whether it should go on."""
LEAST_CORES, LEAST_WORK = 1.7, 0.1
"""It goes on while the process gets so many cores, and it works for this share of its time."""
FIRST_PAUSE, LAST_PAUSE = 0.25, 8.0
"""The seconds between looks at the machine's load. They double after each start that did not last."""

Operation = Callable[..., None]
_instruction = instruction(lambda *arguments: numba.int64(*[numba.int64] * len(arguments)))


class Helper:
    """Its thread ends by itself once it is in the way or has nothing to do, so nobody has to close it."""

    def __init__(self) -> None:
        self._board = np.zeros(2 * SERVING, np.int64)
        self._pause, self._next_look, self._idle = FIRST_PAUSE, 0.0, (0.0, float("inf"))

    def plan(self, operation: Operation, table: ndarray, large: bool = True) -> Callable[[], None]:
        """What runs the operation. The caller keeps alive all memory that `table` points to."""
        return functools.partial(_run, self._board, compile_operation(operation).address, table, large)

    def start_if_idle(self) -> None:
        now = time.monotonic()
        if now < self._next_look or self._board[SERVING]:
            return
        (then, before), idle = self._idle, idle_seconds()
        self._next_look, self._idle = now + self._pause, (now, idle)
        if idle - before > (LEAST_CORES - 1) * (now - then):
            _serve(self._board, 0)  # It compiles here, where no other thread holds numba's lock.
            self._board[SERVING] = 1
            threading.Thread(target=self._serve, name="lightning_sac helper").start()

    def _serve(self) -> None:
        self._pause = min(2 * self._pause, LAST_PAUSE)
        while True:
            start, used = time.monotonic(), time.process_time()
            work = _serve(self._board, TURN) / TURN
            cores = (time.process_time() - used) / (time.monotonic() - start)
            if work < LEAST_WORK or cores < LEAST_CORES:
                break
            self._pause = FIRST_PAUSE
        self._idle, self._next_look = (time.monotonic(), idle_seconds()), time.monotonic() + self._pause
        self._board[SERVING] = 0


def idle_seconds() -> float:
    """Of the CPUs that this process may run on, since the machine started."""
    cpus = psutil.cpu_times(percpu=True)
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(len(cpus))
    return sum(cpu.idle for number, cpu in enumerate(cpus) if number in allowed)


@kernel
def _run(board: ndarray, function: int, table: ndarray, large: bool) -> None:
    """Offer the second half and compute the first. If the offer still stands then, take it back."""
    state, address, rows = board.ctypes.data, table.ctypes.data, len(table)
    if not (large and board[SERVING]):
        _operate(function, address, rows, 0, 2)
        return
    board[FUNCTION], board[TABLE], board[ROWS] = function, address, rows
    _swap(state, DONE, OFFERED)
    _operate(function, address, rows, 0, 1)
    if _swap(state, OFFERED, DONE):
        _operate(function, address, rows, 1, 2)
    while _watch(state) != DONE:
        pass


@functools.partial(kernel, nogil=True)
def _serve(board: ndarray, cycles: int) -> int:
    """Take offers for so many clock cycles. Returns how many of them it worked."""
    state, start, now, worked = board.ctypes.data, _clock(), _clock(), 0
    while now - start < cycles:
        now = _clock()
        if _watch(state) == OFFERED and _swap(state, OFFERED, TAKEN):
            _operate(board[FUNCTION], board[TABLE], board[ROWS], 1, 2)
            _swap(state, TAKEN, DONE)
            worked += _clock() - now
    return worked


@_instruction
def _operate(builder: Any, function: Any, table: Any, rows: Any, first: Any, end: Any) -> Any:
    kind = ir.FunctionType(ir.VoidType(), [I64] * len(OPERATION.args))
    builder.call(builder.inttoptr(function, kind.as_pointer()), [table, rows, first, end])
    return I64(0)


@_instruction
def _swap(builder: Any, address: Any, old: Any, new: Any) -> Any:
    """Atomically write `new` if `old` is there. Returns whether it was."""
    result = builder.cmpxchg(builder.inttoptr(address, I64.as_pointer()), old, new, "seq_cst")
    return builder.zext(builder.extract_value(result, 1), I64)


@_instruction
def _watch(builder: Any, address: Any) -> Any:
    """Atomically read."""
    return builder.load_atomic(builder.inttoptr(address, I64.as_pointer()), "acquire", 8)


@_instruction
def _clock(builder: Any) -> Any:
    return call(builder, "readcyclecounter", I64)
