"""Making, stepping and evaluating Gymnasium environments."""

from typing import TYPE_CHECKING

from lightning_sac.core.lazy import lazy_exports

if TYPE_CHECKING:
    from lightning_sac.envs.collector import Collector as Collector
    from lightning_sac.envs.success import SuccessClassifier as SuccessClassifier
    from lightning_sac.envs.success import SuccessReward as SuccessReward
    from lightning_sac.extensions.simulators.envs.collector import BatchedCollector as BatchedCollector
    from lightning_sac.extensions.simulators.envs.pendulum import BatchedPendulum as BatchedPendulum

__getattr__, __dir__, __all__ = lazy_exports(__name__)
