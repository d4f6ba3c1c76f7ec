"""The normalisers of networks/normalizers.py on arrays. They read the modules' own memory."""

from typing import Any

import numpy as np
import torch
from numpy import float32, ndarray

from lightning_sac.networks.agent import Agent
from lightning_sac.networks.normalizers import ClippedAffine, OneHot
from lightning_sac.training.backends.cpu_kernels.compiling import kernel, view

UNLIMITED = np.full(1, np.inf, float32)


class Scaling:
    def __init__(self, agent: Agent) -> None:
        self._inputs, self._shape = agent.inputs, agent.action_scaler.shape
        self._choice_scaler = agent.action_scaler if agent.spec.choices else None
        low, high = view(agent.action_scaler.low), view(agent.action_scaler.high)
        self._middle, self._radius = (low + high) / 2, (high - low) / 2
        self._divisor = np.where(self._radius > 0, self._radius, float32(0.5))
        self._parts, self._one_hot, first = [], [], 0
        normalizer = agent.normalizer
        for (key, feature), part in zip(normalizer.features.items(), normalizer.parts, strict=True):
            if isinstance(part, OneHot):
                self._one_hot.append((key, part, slice(first, first + feature.size)))
            else:
                limit = view(torch.as_tensor(getattr(part, "limit", np.inf), dtype=torch.float32))
                strict = isinstance(part, ClippedAffine)
                self._parts.append((key, (view(part.center), view(part.spread), limit, strict, first)))
            first += feature.size

    def features(self, observation: dict[str, Any], out: ndarray) -> None:
        """Fill `[F, B]` from raw observations, as arrays or tensors."""
        observation = self._inputs(observation)
        for key, arguments in self._parts:
            _standardize(rows(observation[key]), *arguments, out)
        for key, part, span in self._one_hot:
            out[span] = part(torch.tensor(rows(observation[key]))).numpy().T

    def to_unit(self, action: Any, out: ndarray) -> None:
        """Fill `[A, B]` from the environment's actions."""
        if self._choice_scaler is not None:
            out[:] = self._choice_scaler.to_unit(action).numpy().T
        else:
            _standardize(rows(action), self._middle, self._divisor, UNLIMITED, False, 0, out)

    def to_environment(self, action: ndarray) -> ndarray:
        """The environment's actions from `[A, B]`. Whoever steps with them clips them."""
        if self._choice_scaler is not None:
            return self._choice_scaler.to_environment(torch.from_numpy(action.T)).numpy()
        return (self._middle + action.T * self._radius).reshape(-1, *self._shape)


def rows(values: Any) -> ndarray:
    """An array or a tensor `[B, ...]` as float32 `[B, size]`."""
    array = values if isinstance(values, ndarray) else values.numpy()
    return np.ascontiguousarray(array, float32).reshape(len(array), -1)


@kernel
def _standardize(
    x: ndarray, center: ndarray, spread: ndarray, limits: ndarray, strict: bool, first: int, out: ndarray
) -> None:
    """Column i of `x` goes to row `first + i`. The statistics have a value a column, or just one.

    With `strict`, infinity becomes NaN where it would else be clipped.
    """
    size, width = x.shape
    if size != out.shape[1] or first + width > len(out):
        raise ValueError("A column of the batch has the wrong shape.")
    for i in range(width):
        shift, scale, limit = center[i % len(center)], spread[i % len(spread)], limits[i % len(limits)]
        for b in range(size):
            value = float32(np.nan) if strict and np.isinf(x[b, i]) else (x[b, i] - shift) / scale
            out[first + i, b] = -limit if value < -limit else limit if value > limit else value


@kernel
def copy_inputs(features: ndarray, action: ndarray, start: int, inputs: ndarray) -> None:
    """Copy `[F, B]` and `[A, B]` into each critic's `[F + A, ...]`, from the column `start` on."""
    width, size = features.shape
    for critic in range(len(inputs)):
        for i in range(inputs.shape[1]):
            source, row = features[i] if i < width else action[i - width], inputs[critic, i, start:]
            for b in range(size):
                row[b] = source[b]
