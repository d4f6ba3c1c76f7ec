"""Noticing observations that vary too little, beside their size, for the learner's floats."""

import warnings
from collections.abc import Mapping

import numpy as np

from lightning_sac.core.observations import Arrays

CHECKED_AT = (8, 64, 512)
"""Numbers of steps. Later ones are not looked at, and cost nothing."""
FEWEST_LEVELS = 256
LARGE = 100.0
"""A smaller value that hardly varies while others do is more likely a part at rest than an offset."""


class ResolutionCheck:
    """Follows the range of each element of some keys, given with the dtype that they are narrowed to."""

    def __init__(self, name: str, dtypes: Mapping[str, np.dtype]) -> None:
        self._name, self._dtypes, self._steps = name, dict(dtypes), 0
        self._low: Arrays = {}
        self._high: Arrays = {}

    def add(self, observation: Arrays) -> None:
        if not self._dtypes or self._steps == CHECKED_AT[-1]:
            return
        self._steps += 1
        for key in list(self._dtypes):
            values = observation[key].reshape(len(observation[key]), -1).astype(float)
            self._low[key] = np.minimum(self._low.get(key, np.inf), values.min(0))
            self._high[key] = np.maximum(self._high.get(key, -np.inf), values.max(0))
            if self._steps in CHECKED_AT:
                self._check(key, self._low[key], self._high[key])

    def _check(self, key: str, low: np.ndarray, high: np.ndarray) -> None:
        span, size, dtype = high - low, np.maximum(-low, high), self._dtypes[key]
        gap = np.spacing(size.astype(dtype)).astype(float)
        coarse = (span > 0) & (span < FEWEST_LEVELS * gap)
        if (coarse != (span > 0)).any():
            coarse &= size >= LARGE
        if coarse.any():
            element = coarse.argmax()
            del self._dtypes[key]
            warnings.warn(
                f"Element {element} of the observation {key!r} of {self._name} is near {low[element]:.7g} "
                f"and has varied by {span[element]:.2g}, but the precision of {dtype} is {gap[element]:.2g} "
                "there. Subtract the offset in a wrapper, or declare a float64 space and set precision to "
                "64-true.",
                stacklevel=2,
            )
