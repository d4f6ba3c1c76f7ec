"""Small helpers."""

from typing import TYPE_CHECKING

from lightning_sac.core.lazy import lazy_exports

if TYPE_CHECKING:
    from lightning_sac.utils.profiling import count_parameters, measure_latency, size_in_mb
    from lightning_sac.utils.seeding import seed_everything
    from lightning_sac.utils.tensors import grad_norm, to_tensor
    from lightning_sac.utils.timing import Timer

__all__ = [
    "Timer",
    "count_parameters",
    "grad_norm",
    "measure_latency",
    "seed_everything",
    "size_in_mb",
    "to_tensor",
]
__getattr__, __dir__ = lazy_exports(
    __name__,
    {
        "Timer": ".timing",
        "grad_norm": ".tensors",
        "seed_everything": ".seeding",
        "to_tensor": ".tensors",
        "count_parameters": ".profiling",
        "measure_latency": ".profiling",
        "size_in_mb": ".profiling",
    },
)
