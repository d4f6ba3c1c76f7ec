"""The model of the data's policy on arrays `[A, B]`, with its derivatives."""

import numpy as np
from numpy import ndarray

from lightning_sac.losses import BROAD, NARROW
from lightning_sac.networks.behavior import LOG_STD_CENTER, LOG_STD_RANGE
from lightning_sac.training.backends.cpu_kernels.network import MLPPass


def fit_behavior(behavior: MLPPass, features: ndarray, action: ndarray) -> tuple[float, float]:
    """Find the gradients of `losses.behavior_loss`. Returns that loss and the data's narrowness."""
    behavior.input[0] = features
    mean, raw = np.split(behavior.forward()[0], 2)
    bent = np.tanh(raw)
    log_std = bent * LOG_STD_RANGE + LOG_STD_CENTER
    std = np.exp(log_std)
    z = (mean - action) / std
    loss = (z * z).mean() / 2 + log_std.mean()
    mean[:] = z / (std * z.size)
    raw[:] = (1 - z * z) * (1 - bent * bent) * (LOG_STD_RANGE / z.size)
    behavior.backward()
    coverage = np.minimum(2 * std.mean(1), 1).prod()
    return float(loss), float(np.clip((BROAD - coverage) / (BROAD - NARROW), 0, 1))
