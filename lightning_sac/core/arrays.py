"""The few operations that take a NumPy array and a tensor alike, for code that serves both."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_sac.core.devices import to_device


def library_of(array: Any) -> Any:
    """`torch` or `numpy`. Both have `where`, `concatenate` and `broadcast_to`."""
    return torch if isinstance(array, Tensor) else np


def beside(array: Any, values: Any) -> Any:
    """`values` as a tensor on the device of `array` if that is a tensor, and else as they are."""
    return on_device(array.device, values) if isinstance(array, Tensor) else values


def on_device(device: torch.device, values: Any) -> Tensor:
    return to_device(values if isinstance(values, Tensor) else torch.from_numpy(np.array(values)), device)


def copy_of(array: Any) -> Any:
    return array.clone() if isinstance(array, Tensor) else np.array(array)


def where_rows(mask: np.ndarray, chosen: Any, other: Any) -> Any:
    """The rows of `chosen` where `mask` `[N]` is set, and else those of `other` `[N, ...]`."""
    return library_of(other).where(beside(other, mask.reshape(-1, *[1] * (other.ndim - 1))), chosen, other)


def torch_dtype(dtype: np.dtype | str) -> torch.dtype:
    return torch.from_numpy(np.empty(0, dtype)).dtype
