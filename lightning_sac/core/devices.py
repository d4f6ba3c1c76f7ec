"""What an accelerator can hold, and getting tensors there without waiting for it."""

from functools import cache

import torch
from torch import Tensor

WIDER = {torch.uint16: torch.int32, torch.uint32: torch.int64, torch.uint64: torch.int64}
"""Accelerators cannot index these unsigned types, nor compute with them."""


@cache
def has_float64(device: torch.device) -> bool:
    """Apple's GPUs do not."""
    try:
        torch.empty(1, dtype=torch.float64, device=device)
    except (TypeError, RuntimeError):
        return False
    return True


def dtype_on(device: torch.device, dtype: torch.dtype) -> torch.dtype:
    """The nearest to `dtype` that the device can work with."""
    if device.type == "cpu":
        return dtype
    return torch.float32 if dtype == torch.float64 and not has_float64(device) else WIDER.get(dtype, dtype)


def to_device(tensor: Tensor, device: torch.device | str, dtype: torch.dtype | None = None) -> Tensor:
    """`tensor.to(device, dtype)`, in a dtype that suits the device. A copy to it is only queued."""
    device = torch.device(device)
    tensor = tensor.to(dtype_on(device, dtype or tensor.dtype))
    if device.type in ("cpu", "mps"):  # MPS would read the source later, when it may be gone.
        return tensor.to(device)
    if device.type == "cuda" and tensor.is_cpu:
        tensor = tensor.contiguous().pin_memory()
    return tensor.to(device, non_blocking=True)


def free_memory(device: torch.device) -> int | None:
    """The bytes that are free on a device with memory of its own."""
    ask = getattr(torch.get_device_module(device), "mem_get_info", None)
    return None if ask is None else ask(device)[0]


def can_capture(device: torch.device) -> bool:
    """Whether the device has CUDA graphs."""
    return hasattr(torch.get_device_module(device), "CUDAGraph")
