"""How the CPU kernels run on threads.

numba's own `parallel=True` is avoided: its OpenMP layer aborts in a forked child and competes with
torch's, and its fallback layer aborts when two threads call at once. The kernels release the GIL
and run on ordinary Python threads instead.
"""

import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any

import numba
import numpy as np

from lightning_sac.core import jit

kernel = partial(jit.kernel, nogil=True)


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="knn")  # starts threads on demand


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)  # threads do not survive a fork


def share(work: Callable[[np.ndarray], None], threads: int) -> None:
    """Run `work(counter)` on this thread and `threads - 1` others.

    Each call claims tasks from the counter until none is left, so a thread that starts late, or
    never, holds nobody up.
    """
    counter = np.zeros(1, np.int64)
    exiting = not threading.main_thread().is_alive()  # by then the pool refuses work
    others = [] if exiting else [_pool().submit(work, counter) for _ in range(threads - 1)]
    work(counter)
    for other in others:
        if not other.cancel():
            other.result()


@jit.instruction(lambda counter: numba.int64(counter))
def claim(builder: Any, counter: Any) -> Any:
    """Atomically return `counter[0]` and add one to it."""
    return builder.atomic_rmw("add", counter.data, jit.I64(1), "monotonic")


def aligned(rows: int, columns: int, dtype: Any) -> np.ndarray:
    """An empty array that starts on a cache line, so that no vector straddles two."""
    size = rows * columns * np.dtype(dtype).itemsize
    raw = np.empty(size + 64, np.uint8)
    start = -raw.__array_interface__["data"][0] % 64
    return raw[start : start + size].view(dtype).reshape(rows, columns)
