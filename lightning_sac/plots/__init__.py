"""Pictures of runs, data and policies. Each shows itself in a notebook."""

from typing import TYPE_CHECKING

from lightning_sac.core.lazy import lazy_exports

if TYPE_CHECKING:
    from lightning_sac.plots.clouds import point_cloud as point_cloud
    from lightning_sac.plots.curves import learning_curves as learning_curves
    from lightning_sac.plots.fleet import clients as clients
    from lightning_sac.plots.maps import value_map as value_map
    from lightning_sac.plots.video import rollout_video as rollout_video

__getattr__, __dir__, __all__ = lazy_exports(__name__)
