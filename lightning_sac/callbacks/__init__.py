"""Callbacks for `trainer.callbacks`."""

from typing import TYPE_CHECKING

from lightning_sac.core.lazy import lazy_exports

if TYPE_CHECKING:
    from lightning_sac.callbacks.checkpoints import Checkpoints
    from lightning_sac.callbacks.profile import Profile
    from lightning_sac.callbacks.videos import Videos
    from lightning_sac.extensions.points.callbacks.graph import GraphEncoder

__all__ = ["Checkpoints", "GraphEncoder", "Profile", "Videos"]
__getattr__, __dir__ = lazy_exports(
    __name__,
    {
        "Checkpoints": ".checkpoints",
        "GraphEncoder": "lightning_sac.extensions.points.callbacks.graph",
        "Profile": ".profile",
        "Videos": ".videos",
    },
)
