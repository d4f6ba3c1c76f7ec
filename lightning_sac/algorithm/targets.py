"""Target networks."""

from itertools import chain

import torch
from torch import Tensor, nn


@torch.no_grad()
def polyak_update(source: nn.Module, target: nn.Module, tau: float | Tensor) -> None:
    """`target += tau * (source - target)`, for weights and running statistics. Counters are copied."""
    sources, targets = (chain(module.parameters(), module.buffers()) for module in (source, target))
    for new, old in zip(sources, targets, strict=True):
        if old.is_floating_point():
            old.lerp_(new, tau)
        else:
            old.copy_(new)
