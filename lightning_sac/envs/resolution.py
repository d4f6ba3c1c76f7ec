"""Noticing observations that vary too little, beside their size, for the learner's floats."""

from collections.abc import Mapping

import numpy as np

from lightning_sac.core.observations import Arrays
from lightning_sac.errors import UsageError

FEWEST_LEVELS = {64: 4, 512: 32}
"""The values that must fit into an element's range after so many steps. Later steps are not looked at."""
LARGE = 100.0
"""A smaller value that hardly varies while others do is more likely a part at rest than an offset."""


class ResolutionCheck:
    """Follows the range of each element of some keys, given with the dtype that they are narrowed to."""

    def __init__(self, name: str, dtypes: Mapping[str, np.dtype]) -> None:
        self._name, self._dtypes, self._steps = name, dict(dtypes), 0
        self._low: Arrays = {}
        self._high: Arrays = {}

    def add(self, observation: Arrays) -> None:
        if not self._dtypes or self._steps == max(FEWEST_LEVELS):
            return
        self._steps += 1
        for key in self._dtypes:
            values = observation[key].reshape(len(observation[key]), -1).astype(float)
            self._low[key] = np.minimum(self._low.get(key, np.inf), values.min(0))
            self._high[key] = np.maximum(self._high.get(key, -np.inf), values.max(0))
            if self._steps in FEWEST_LEVELS:
                self._check(key, self._low[key], self._high[key])

    def _check(self, key: str, low: np.ndarray, high: np.ndarray) -> None:
        span, size, dtype = high - low, np.maximum(-low, high), self._dtypes[key]
        gap = np.spacing(size.astype(dtype)).astype(float)
        rounded = (low.astype(dtype) != low) | (high.astype(dtype) != high)
        coarse = rounded & (span > 0) & (span < FEWEST_LEVELS[self._steps] * gap)
        if (coarse != (span > 0)).any():
            coarse &= size >= LARGE
        if coarse.any():
            element = coarse.argmax()
            raise UsageError(
                f"Element {element} of the observation {key!r} of {self._name} is near {low[element]:.7g} "
                f"and has varied by {span[element]:.2g}, but the precision of {dtype} is {gap[element]:.2g} "
                "there. Subtract the offset in a wrapper, or declare a float64 space and set precision to "
                "64-true."
            )
