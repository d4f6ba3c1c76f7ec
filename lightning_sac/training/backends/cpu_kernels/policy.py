"""The Gaussian policy and the model of the data's policy on arrays `[A, B]`, with their derivatives."""

import math

import numpy as np
from numpy import float32, ndarray

from lightning_sac.losses import BROAD, NARROW
from lightning_sac.networks.behavior import LOG_STD_CENTER, LOG_STD_RANGE
from lightning_sac.settings import ActorSettings
from lightning_sac.training.backends.cpu_kernels.compiling import exp, kernel, tanh
from lightning_sac.training.backends.cpu_kernels.network import MLPPass


class GaussianPass:
    """`a = tanh(u)` for `u = mean + exp(log_std) noise`, or `a = u` without the squash.

    The actor's output is `[2A, B]`, or `[A, B]` with a fixed deviation.

    Attributes:
        features: `[F, B]`. Fill it before `sample`.
        action: `[A, B]`.
        log_prob: `[B]`.
    """

    def __init__(self, actor: MLPPass, settings: ActorSettings) -> None:
        self._actor, self._squash = actor, settings.squash
        self.features, self._output = actor.input[0], actor.output[0]
        actions, size = len(self._output) // (1 if settings.std else 2), self._output.shape[1]
        self._work = np.zeros((4, actions, size), float32)
        self.action, self.log_prob = self._work[0], np.zeros(size, float32)
        low, high = [math.log(settings.std)] * 2 if settings.std else settings.log_std_bounds
        self._bounds = float32(low), float32(high), settings.bounds_are_soft

    def sample(self, noise: ndarray) -> None:
        """`noise` is `[B, A]`."""
        self._actor.forward()
        _sample(self._output, noise, *self._bounds, self._squash, self._work, self.log_prob)

    def mode(self) -> tuple[ndarray, ndarray | int]:
        """After `sample`: the deterministic action `[A, B]`, and its slope in the mean."""
        mean = self._output[: len(self.action)]
        return (action := np.tanh(mean), 1 - action * action) if self._squash else (mean.copy(), 1)

    def backward(self, inputs: ndarray, log_prob: float, mean: ndarray | None = None) -> None:
        """Find the actor's gradients from those of the critics' `inputs` `[E, F + A, B]` and the others."""
        _backward(self._output, inputs, float32(log_prob), self._squash, self._work)
        if mean is not None:
            self._output[: len(mean)] += mean
        self._actor.backward()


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


@kernel
def _sample(
    output: ndarray, noise: ndarray, low: float32, high: float32, soft: bool, squash: bool,
    work: ndarray, log_prob: ndarray,
) -> None:  # fmt: skip
    """`log_prob = sum -(noise^2 + log 2 pi) / 2 - log_std - log(1 - tanh(u)^2)`.

    The last term is `2 (log 2 - |u| - log(1 + e^(-2 |u|)))`, which stays finite when tanh saturates.
    """
    action, offset, slope, tail = work[0], work[1], work[2], work[3]
    actions, size = action.shape
    half, one = (high - low) * float32(0.5), float32(1)
    log_prob.fill(-actions * (0.5 * math.log(2 * math.pi) + squash * math.log(4)))
    for a in range(actions):
        second = len(output) - actions + a  # With a fixed deviation, low equals high and any row will do.
        for b in range(size):
            offset[a, b] = noise[b, a]
        for b in range(size):
            raw, z = output[second, b], offset[a, b]
            bent = tanh(raw)
            log_std = low + half * (bent + one) if soft else low if raw < low else high if raw > high else raw
            slope[a, b] = half * (one - bent * bent) if soft else float32(raw == log_std)
            offset[a, b] = exp(log_std) * z
            log_prob[b] -= float32(0.5) * z * z + log_std
        for b in range(size):
            u = output[a, b] + offset[a, b]
            action[a, b], tail[a, b] = tanh(u) if squash else u, one + exp(float32(-2) * abs(u))
            log_prob[b] += float32(2 * squash) * abs(u)
    for b in range(size * squash):
        product = 1.0  # One logarithm serves many factors, each of which is at most 2.
        for a in range(actions):
            product *= tail[a, b]
            if a % 512 == 511 or a == actions - 1:
                log_prob[b] += 2 * math.log(product)
                product = 1.0


@kernel
def _backward(output: ndarray, inputs: ndarray, dlog_prob: float32, squash: bool, work: ndarray) -> None:
    """`du = (1 - a^2) da + 2 a dlog_prob`, `dmean = du` and `dlog_std = (u - mean) du - dlog_prob`."""
    action, offset, slope = work[0], work[1], work[2]
    actions, size = action.shape
    for a in range(actions):
        output[a].fill(0)
        for critic in range(len(inputs)):
            for b in range(size):
                output[a, b] += inputs[critic, inputs.shape[1] - actions + a, b]
        for b in range(size * squash):
            value = action[a, b]
            output[a, b] = (float32(1) - value * value) * output[a, b] + float32(2) * dlog_prob * value
        for b in range(size * (len(output) > actions)):
            output[actions + a, b] = (offset[a, b] * output[a, b] - dlog_prob) * slope[a, b]
