"""Making tensors, and measuring their gradients."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_sac.core.devices import to_device
from lightning_sac.errors import UsageError


def grad_norm(module_or_parameters: nn.Module | Tensor | Iterable[Tensor]) -> Tensor:
    """The 2-norm of all gradients as one vector, or zero if there are none. Does not wait for the device."""
    source = module_or_parameters
    if isinstance(source, nn.Module):
        source = source.parameters()
    parameters = [source] if isinstance(source, Tensor) else list(source)
    gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
    if not gradients:
        return torch.zeros((), device=parameters[0].device if parameters else None)
    values = [gradient.coalesce().values() if gradient.is_sparse else gradient for gradient in gradients]
    # The norm of half-precision gradients can overflow although each of them is finite.
    return nn.utils.get_total_norm([value.float() if value.itemsize < 4 else value for value in values])


def to_tensor(
    value: Any, device: torch.device | str | None = None, dtype: torch.dtype | None = torch.float32
) -> Any:
    """Turn arrays, numbers and lists of them into tensors, keeping the dicts and tuples around them.

    Like `torch.as_tensor`, the result shares memory with the input where it can.

    Args:
        value: What to convert.
        device: Where to put it. None leaves tensors where they are and the rest on the CPU.
        dtype: For floating-point values; None keeps theirs. Integers and bools keep their dtype,
            unless the device cannot work with it.
    """
    if isinstance(value, Mapping):
        return {key: to_tensor(item, device, dtype) for key, item in value.items()}
    if isinstance(value, tuple):
        items = [to_tensor(item, device, dtype) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    tensor = _as_tensor(value)
    dtype = dtype if tensor.is_floating_point() else None
    return tensor.to(dtype=dtype) if device is None else to_device(tensor, device, dtype)


def _as_tensor(value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value
    try:
        if isinstance(value, list) and value and all(isinstance(item, Tensor) for item in value):
            return torch.stack(value)
        array = np.asarray(value)
        odd_strides = any(stride < 0 or stride % array.itemsize for stride in array.strides)
        if odd_strides or not array.flags.writeable or not array.dtype.isnative:
            array = array.astype(array.dtype.newbyteorder("="), order="C")
        return torch.from_numpy(array)
    except (TypeError, ValueError, RuntimeError) as error:
        raise UsageError(
            f"Cannot make a tensor of this {type(value).__name__}: it must hold numbers in a regular shape."
        ) from error
