"""Trained models as files: checkpoints, safetensors folders, the Hub, ONNX and `torch.export`."""

from typing import TYPE_CHECKING

from lightning_sac.core.lazy import lazy_exports

if TYPE_CHECKING:
    from lightning_sac.export.checkpoint import read_checkpoint as read_checkpoint
    from lightning_sac.export.hub import HubMixin as HubMixin

__getattr__, __dir__, __all__ = lazy_exports(__name__)
