"""Cheaper ways to the update of module.py: without autograd on a CPU, and as a CUDA graph on a GPU.

docs/speed.md has the method. The CPU's arrays are `[E, features, B]`: with the batch last, batch statistics
are sums along a row, and every loop has a long contiguous axis however few features there are.
"""

import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from lightning_sac.training.backends.coverage import reason_to_decline
from lightning_sac.training.backends.cuda_graph import CapturedUpdate
from lightning_sac.training.optimization import OptimizerStep

if TYPE_CHECKING:
    from lightning_sac.training.backends.cpu_kernels.update import FastUpdate

log = logging.getLogger("lightning_sac.fast")


def choose_path(
    learner: Any, reference: type, descents: Sequence[OptimizerStep]
) -> "FastUpdate | CapturedUpdate | None":
    """The fast update for a run that is about to start, or None if it needs the eager one."""
    if (reason := reason_to_decline(learner, reference, descents, learner.device.type)) is not None:
        log.debug(f"Using the eager update: {reason}.")
        return None
    if learner.device.type == "cuda":
        return CapturedUpdate(learner.agent, learner._update, descents)
    from lightning_sac.training.backends.cpu_kernels.update import (
        FastUpdate,  # Importing numba takes a while.
    )

    return FastUpdate(learner.agent, learner.settings, descents)
