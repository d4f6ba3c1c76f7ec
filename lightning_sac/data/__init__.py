"""Transitions: reading, storing, splitting and sampling them."""

from typing import TYPE_CHECKING

from lightning_sac.core.lazy import lazy_exports

if TYPE_CHECKING:
    from lightning_sac.data.indices import (
        create_dataloader_from_indices,
        load_client_indices,
        load_public_indices,
    )
    from lightning_sac.data.replay.samplers import ClientSampler, RowPool, Sampler
    from lightning_sac.data.replay.transforms import BatchTransform, RandomShift
    from lightning_sac.extensions.prioritized.data import PrioritizedSampler

__all__ = [
    "BatchTransform",
    "ClientSampler",
    "PrioritizedSampler",
    "RandomShift",
    "RowPool",
    "Sampler",
    "create_dataloader_from_indices",
    "load_client_indices",
    "load_public_indices",
]
__getattr__, __dir__ = lazy_exports(
    __name__,
    dict.fromkeys(__all__, ".indices")
    | dict.fromkeys(["ClientSampler", "RowPool", "Sampler"], ".replay.samplers")
    | dict.fromkeys(["BatchTransform", "RandomShift"], ".replay.transforms")
    | {"PrioritizedSampler": "lightning_sac.extensions.prioritized.data"},
)
