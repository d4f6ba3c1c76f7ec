"""Finding memory for transitions: in RAM, in memory-mapped files or on a GPU."""

import shutil
import tempfile
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from lightning_sac.core.devices import dtype_on, free_memory, torch_dtype
from lightning_sac.data.formats.cache import available_memory
from lightning_sac.errors import UsageError

CPU = torch.device("cpu")


def choose_device(nbytes: int, training_device: torch.device, on_device: bool | None) -> torch.device:
    if on_device is None:
        on_device = nbytes < (free_memory(training_device) or 0) / 2
    return training_device if on_device else CPU


def require_memory(nbytes: int, device: torch.device, directory: Path | None) -> None:
    """Memory is taken as it is written, so without this check a run would die hours in."""
    if directory is not None:
        directory.mkdir(parents=True, exist_ok=True)
        free, where = float(shutil.disk_usage(directory).free), f"on the disk of {directory}"
    elif (on_device := free_memory(device)) is not None:
        free, where = on_device, f"on {device}"
    else:
        free, where = available_memory(), "in memory"
    if nbytes > free:
        raise UsageError(
            f"The replay buffer needs {nbytes / 1e9:,.1f} GB, and {free / 1e9:,.1f} GB are free {where}. "
            "Lower its capacity (--data.buffer.capacity), or keep it on a larger disk "
            "(--data.buffer.directory)."
        )


def allocate(
    shape: tuple[int, ...], dtype: np.dtype, device: torch.device, directory: Path | None = None
) -> Tensor:
    """An uninitialised tensor. With a directory it maps a nameless file, which goes when the tensor does."""
    if directory is None:
        return torch.empty(shape, dtype=dtype_on(device, torch_dtype(dtype)), device=device)
    with tempfile.TemporaryFile(dir=directory) as file:
        return torch.from_numpy(np.memmap(file, dtype, "w+", shape=shape))
