"""The size of a module, and times that include the work queued on an accelerator."""

from collections.abc import Callable
from time import perf_counter
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import nn

from lightning_sac.errors import require

FEWEST_CALLS = 5


class Timer:
    """Time a `with` block; `elapsed` then holds its seconds.

    Args:
        device: The device to wait for, before and after the block. None means the current
            accelerator, if there is one.
    """

    def __init__(self, device: torch.device | str | None = None) -> None:
        self.device = None if device is None else torch.device(device)
        self.elapsed = 0.0

    def __enter__(self) -> Self:
        self._wait()
        self._start = perf_counter()
        return self

    def __exit__(self, *exception: object) -> None:
        self._wait()
        self.elapsed = perf_counter() - self._start

    def _wait(self) -> None:
        if torch.accelerator.is_available() if self.device is None else self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)


class Latency(NamedTuple):
    median_ms: float
    p99_ms: float
    calls_per_second: float


def count_parameters(module: nn.Module, trainable_only: bool = False) -> int:
    """A parameter that is shared counts once."""
    return sum(p.numel() for p in module.parameters() if p.requires_grad or not trainable_only)


def size_in_mb(module: nn.Module) -> float:
    """The millions of bytes in its parameters and buffers."""
    return sum(tensor.nbytes for tensor in (*module.parameters(), *module.buffers())) / 1e6


def measure_latency(
    call: Callable[[], object], device: torch.device | str | None = None, seconds: float = 1.0
) -> Latency:
    """Time `call` over and over for `seconds`, after a tenth of that to warm up. `device` is `Timer`'s."""
    require(0 < seconds < np.inf, f"seconds must be positive, not {seconds}.")
    timer = Timer(device)

    def repeat(duration: float) -> np.ndarray:
        times: list[float] = []
        end = perf_counter() + duration
        while len(times) < FEWEST_CALLS or perf_counter() < end:
            with timer:
                call()
            times.append(timer.elapsed)
        return np.array(times)

    repeat(seconds / 10)
    times = repeat(seconds)
    median, p99 = np.percentile(1e3 * times, [50, 99]).tolist()
    return Latency(median, p99, float(1 / times.mean()))
