"""Telling a few outliers, such as a sensor's glitches, from the tail of ordinary ones."""

import numpy as np

FEW = 5
"""More values than this recur, and so belong to the task."""
ONE_MORE_IN = 50_000
GAP = 10.0
"""An outlier is at least so many times as large as every ordinary one."""
SPARSE_GAP = 300.0
"""The same where most values are equal, as contact forces are. The others may then differ widely."""


def few_of(count: int) -> int:
    """The most values among `count` that can be outliers."""
    return FEW + count // ONE_MORE_IN


def find_outliers(values: np.ndarray, deviation: float = 0.0) -> np.ndarray:
    """`[N]` bool: the few of `values` that lie far further from the median than all others.

    Equal values count once, since a batch may hold a row many times. `deviation` is that of earlier values.
    """
    distance = np.abs(values - np.median(values.astype(np.float64)))
    distinct = np.unique(distance)
    few = min(few_of(len(values)), max(len(distinct) // 4, 1), len(distinct) - 1)
    ordinary = max(distinct[-1 - few], 3 * deviation)
    dense = len(distinct) > FEW and np.median(distance) > 0
    outliers = distance > (GAP if dense else SPARSE_GAP) * ordinary
    return outliers & (ordinary > 0 and outliers.mean() <= 1 / 4)
