"""Transitions: reading, storing, splitting and sampling them."""

from typing import TYPE_CHECKING

from lightning_sac.core.lazy import lazy_exports

if TYPE_CHECKING:
    from lightning_sac.data.indices import create_dataloader_from_indices as create_dataloader_from_indices
    from lightning_sac.data.indices import load_client_indices as load_client_indices
    from lightning_sac.data.indices import load_public_indices as load_public_indices
    from lightning_sac.data.replay.samplers import ClientSampler as ClientSampler
    from lightning_sac.data.replay.samplers import RowPool as RowPool
    from lightning_sac.data.replay.samplers import Sampler as Sampler
    from lightning_sac.data.replay.transforms import BatchTransform as BatchTransform
    from lightning_sac.extensions.cameras.data.shift import RandomShift as RandomShift
    from lightning_sac.extensions.prioritized.data import PrioritizedSampler as PrioritizedSampler

__getattr__, __dir__, __all__ = lazy_exports(__name__)
