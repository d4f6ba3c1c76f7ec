"""Pictures of runs, data and policies. Each shows itself in a notebook."""

from typing import TYPE_CHECKING

from lightning_sac.core.lazy import lazy_exports

if TYPE_CHECKING:
    from lightning_sac.plots.clouds import point_cloud
    from lightning_sac.plots.curves import learning_curves
    from lightning_sac.plots.fleet import clients
    from lightning_sac.plots.maps import value_map
    from lightning_sac.plots.video import rollout_video

__all__ = ["clients", "learning_curves", "point_cloud", "rollout_video", "value_map"]
__getattr__, __dir__ = lazy_exports(
    __name__,
    {
        "clients": ".fleet",
        "learning_curves": ".curves",
        "point_cloud": ".clouds",
        "rollout_video": ".video",
        "value_map": ".maps",
    },
)
