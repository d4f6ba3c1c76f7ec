"""Making, stepping and evaluating Gymnasium environments."""

from typing import TYPE_CHECKING

from lightning_sac.core.lazy import lazy_exports

if TYPE_CHECKING:
    from lightning_sac.envs.collector import Collector
    from lightning_sac.envs.success import SuccessClassifier, SuccessReward
    from lightning_sac.extensions.simulators.envs.collector import BatchedCollector
    from lightning_sac.extensions.simulators.envs.pendulum import BatchedPendulum

__all__ = ["BatchedCollector", "BatchedPendulum", "Collector", "SuccessClassifier", "SuccessReward"]
__getattr__, __dir__ = lazy_exports(
    __name__,
    {
        "BatchedCollector": "lightning_sac.extensions.simulators.envs.collector",
        "BatchedPendulum": "lightning_sac.extensions.simulators.envs.pendulum",
        "Collector": ".collector",
        "SuccessClassifier": ".success",
        "SuccessReward": ".success",
    },
)
