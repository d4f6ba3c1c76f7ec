"""Callbacks for `trainer.callbacks`."""

from typing import TYPE_CHECKING

from lightning_sac.core.lazy import lazy_exports

if TYPE_CHECKING:
    from lightning_sac.callbacks.checkpoints import Checkpoints as Checkpoints
    from lightning_sac.callbacks.profile import Profile as Profile
    from lightning_sac.callbacks.videos import Videos as Videos
    from lightning_sac.extensions.points.callbacks import GraphEncoder as GraphEncoder

__getattr__, __dir__, __all__ = lazy_exports(__name__)
