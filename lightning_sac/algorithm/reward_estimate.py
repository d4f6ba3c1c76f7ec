"""The size of returns, from batches that come without a summary and in no order."""

from typing import NamedTuple

import numpy as np

from lightning_sac.core.batch import Batch, RewardSummary
from lightning_sac.core.outliers import (
    DOMINANCE,
    FEW,
    GAP,
    LARGEST_BONUS,
    TrimmedSummary,
    warn_of_recurring,
    warn_of_wild,
)


class Outlier(NamedTuple):
    """A row with a wild reward. A loader repeats its rows, so they are told apart by a `checksum`."""

    checksum: float
    reward: float
    ending: bool


def estimate_rewards(batch: Batch, discount: float, earlier: RewardSummary) -> RewardSummary:
    """The largest return that any batch has suggested, without wild rewards unless they recur.

    A return is taken to be the batch's mean reward, earned until it is discounted away or terminates.
    """
    reward, terminated = batch.reward.float().cpu().numpy().ravel(), batch.terminated.cpu().numpy().ravel()
    horizon = 1 / max(1 - discount * (1 - terminated.mean()), 1e-3)
    wild = _wild_rows(reward, horizon, earlier)
    seen = _covering(earlier, reward[~wild], horizon)

    known: frozenset[Outlier] = getattr(earlier, "outliers", frozenset())
    # Where most steps terminate, that says nothing about a reward.
    endings = terminated & (terminated.mean() < 1 / 2)
    rows = np.flatnonzero(wild).tolist()
    found = {Outlier(_checksum(batch, row), float(reward[row]), bool(endings[row])) for row in rows}
    outliers = {row for row in known | found if abs(row.reward) > max(-seen.lowest, seen.highest)}
    if real := _real(outliers, seen):
        seen = _covering(seen, np.array([row.reward for row in real]), horizon=1)
        if real & known:
            warn_of_recurring(seen)
    estimate = TrimmedSummary.of(seen, outliers - real)
    if estimate.outliers and not known:
        warn_of_wild(max((row.reward for row in estimate.outliers), key=abs), seen)
    return estimate


def _covering(earlier: RewardSummary, reward: np.ndarray, horizon: float) -> RewardSummary:
    lowest, highest = min(earlier.lowest, float(reward.min())), max(earlier.highest, float(reward.max()))
    typical = abs(float(reward.mean(dtype=np.float64) * horizon))
    return RewardSummary(0.0, max(earlier.return_peak, typical, -lowest, highest), lowest, highest)


def _wild_rows(reward: np.ndarray, horizon: float, earlier: RewardSummary) -> np.ndarray:
    size, wild = np.abs(reward), np.zeros(len(reward), bool)
    if not GAP * max(-earlier.lowest, earlier.highest) < size.max() < np.inf:
        return wild
    seen = _covering(earlier, reward, horizon)
    for ceiling in np.unique(size)[::-1][1 : FEW + 1]:
        above = size > ceiling
        sparse = not earlier.return_peak and np.mean(reward[~above] != 0) < 1 / 2
        if sparse or above.mean() > 1 / 4:
            break
        rest = _covering(earlier, reward[~above], horizon)
        far = max(-seen.lowest, seen.highest) > GAP * max(-rest.lowest, rest.highest)
        if far and seen.return_peak > DOMINANCE * rest.return_peak:
            wild, seen = above, rest
    return wild


def _real(outliers: set[Outlier], seen: RewardSummary) -> set[Outlier]:
    """Those that look like a bonus for success or a crash penalty, or else the smallest if there are many."""
    endings = {row for row in outliers if row.ending and row.reward < LARGEST_BONUS * seen.return_peak}
    if len(endings) > 1 or any(row.reward > 0 for row in endings):
        return endings
    smallest = min((abs(row.reward) for row in outliers), default=0)
    return {row for row in outliers if abs(row.reward) <= GAP * smallest and len(outliers) > FEW}


def _checksum(batch: Batch, row: int) -> float:
    return sum(float(column[row].float().sum()) for column in (*batch.observation.values(), batch.action))
