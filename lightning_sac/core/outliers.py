"""Telling a few wild values, such as a sensor's glitches, from the tail of ordinary ones."""

import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np

from lightning_sac.core.batch import RewardSummary

FEW = 5
"""More values than this recur, and so belong to the task."""
ONE_MORE_IN = 50_000
GAP = 10.0
"""A wild value is at least so many times as large as every ordinary one."""
SPARSE_GAP = 300.0
"""The same where most values are equal, as contact forces are. The others may then differ widely."""
DOMINANCE = 3.0
"""Wild rewards are left out only if they would multiply the largest return by more than this."""
LARGEST_BONUS = 1e5
"""A reward for ending an episode is believed at first sight, up to so many times any other return."""


class TrimmedSummary(RewardSummary):
    """A summary that may leave out wild rewards. The learner clips them in the batches that carry it.

    Attributes:
        outliers: What its maker remembers of them. It is empty until the user has been told of one.
    """

    outliers: frozenset[Any] = frozenset()

    @classmethod
    def of(cls, ordinary: RewardSummary, outliers: Iterable[Any]) -> "TrimmedSummary":
        summary = cls(*ordinary)
        summary.outliers = frozenset(outliers)
        return summary


def few_of(count: int) -> int:
    """The most values among `count` that can be wild."""
    return FEW + count // ONE_MORE_IN


def wild_values(values: np.ndarray, deviation: float = 0.0) -> np.ndarray:
    """`[N]` bool: the few of `values` that lie far further from the median than all others.

    Equal values count once, since a batch may hold a row many times. `deviation` is that of earlier values.
    """
    distance = np.abs(values - np.median(values.astype(np.float64)))
    distinct = np.unique(distance)
    few = min(few_of(len(values)), max(len(distinct) // 4, 1), len(distinct) - 1)
    ordinary = max(distinct[-1 - few], 3 * deviation)
    dense = len(distinct) > FEW and np.median(distance) > 0
    wild = distance > (GAP if dense else SPARSE_GAP) * ordinary
    return wild & (ordinary > 0 and wild.mean() <= 1 / 4)


def warn_of_wild(reward: float, ordinary: RewardSummary) -> None:
    warnings.warn(
        f"A reward of {reward:g} is an outlier: the ordinary ones run from {ordinary.lowest:.4g} to "
        f"{ordinary.highest:.4g}. With critic.scale_rewards, it is clipped and left out of the scale until "
        f"more than {FEW} of its size have come. If it is a fault, correct it at its source. To learn it in "
        "full at once, set critic.scale_rewards to false and critic.bins to null.",
        stacklevel=3,
    )


def warn_of_recurring(seen: RewardSummary) -> None:
    warnings.warn(
        f"The outliers among the rewards recur, so the reward scale now covers {seen.lowest:g} to "
        f"{seen.highest:g}. If they are faults, they will drown the others: correct them at their source.",
        stacklevel=3,
    )
