"""The size of returns, without the few wild rewards that would else decide it."""

import math
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from lightning_sac.core.batch import RewardSummary
from lightning_sac.core.outliers import (
    DOMINANCE,
    GAP,
    LARGEST_BONUS,
    TrimmedSummary,
    few_of,
    warn_of_recurring,
    warn_of_wild,
)

ENOUGH = 8
"""With fewer other rewards than this that are not 0, the rewards are sparse, and none is wild."""


@dataclass
class Tier:
    """The running discounted sum of the rewards below a power of ten. Larger ones count as 0.

    Attributes:
        decade: The rewards are smaller than `10 ** (decade + 1)`. It is -inf if all are 0.
        running: The sum in each environment, as a list or an array.
        count: The steps, with the `mean`, the summed `squares` of deviations and the `peak` of that sum.
        nonzero: How many of the rewards are not 0.
        endings: How many of them terminated an episode.
        successes: How many of those were positive.
    """

    decade: float
    running: Any
    count: int = 0
    mean: float = 0.0
    squares: float = 0.0
    peak: float = 0.0
    lowest: float = math.inf
    highest: float = -math.inf
    nonzero: int = 0
    endings: int = 0
    successes: int = 0

    @property
    def largest(self) -> float:
        return max(-self.lowest, self.highest)

    @property
    def furthest(self) -> float:
        return max(self.lowest, self.highest, key=abs)

    def add(self, env: int, reward: float, terminated: bool, discount: float, included: bool) -> None:
        if included:
            self.lowest, self.highest = min(self.lowest, reward), max(self.highest, reward)
            self.nonzero += reward != 0
            self.endings += terminated
            self.successes += terminated and reward > 0
        value = discount * self.running[env] + (reward if included else 0.0)
        self.running[env] = 0.0 if terminated else value
        self.count += 1
        shift = value - self.mean
        self.mean += shift / self.count
        self.squares += shift * (value - self.mean)
        self.peak = max(self.peak, abs(value))

    def add_all(
        self,
        envs: np.ndarray | slice,
        reward: np.ndarray,
        terminated: np.ndarray,
        discount: float,
        included: np.ndarray,
    ) -> None:
        """`add` for one step of each of `envs`."""
        if len(own := reward[included]):
            ends = terminated[included]
            self.lowest = min(self.lowest, float(own.min()))
            self.highest = max(self.highest, float(own.max()))
            self.nonzero += int(np.count_nonzero(own))
            self.endings += int(np.count_nonzero(ends))
            self.successes += int(np.count_nonzero(own[ends] > 0))
        self.running = np.asarray(self.running)
        values = discount * self.running[envs] + reward * included
        self.running[envs] = values * ~terminated
        mean, part = float(values.mean()), len(values) / (self.count + len(values))
        self.squares += float(np.square(values - mean).sum()) + (mean - self.mean) ** 2 * self.count * part
        self.mean += (mean - self.mean) * part
        self.count, self.peak = self.count + len(values), max(self.peak, float(np.abs(values).max()))

    def summary(self) -> RewardSummary:
        if not self.count:
            return RewardSummary()
        return RewardSummary(math.sqrt(self.squares / self.count), self.peak, self.lowest, self.highest)


class RewardTracker:
    """Follows the discounted sum of past rewards in each environment, as a guide to the size of values.

    The sum restarts on termination only, since values bootstrap through a time limit too. Whether a reward
    is wild may show only later, so there is a `Tier` for each decade that leaves out just a few rewards.
    """

    def __init__(self, running: list[float]) -> None:
        self.tiers = [Tier(-math.inf, running)]
        self._left_out: float | None = None  # While rewards are left out: the peak without them.

    def add(self, env: int, reward: float, terminated: bool, discount: float) -> None:
        decade, tiers = _decade(reward), self.tiers
        if decade > tiers[0].decade:
            self._add_tier(decade)
        for tier in tiers:
            tier.add(env, reward, terminated, discount, included=decade <= tier.decade)
        if self._leaves_out_many():
            del tiers[0]

    def add_all(
        self, stepped: np.ndarray, rewards: np.ndarray, terminated: np.ndarray, discount: float
    ) -> None:
        """`add` for each environment that has `stepped`. All three arrays have a value for every one."""
        if not stepped.any():
            return
        envs = slice(None) if stepped.all() else stepped
        rewards, terminated = rewards[envs], terminated[envs]
        with np.errstate(divide="ignore"):
            decades = np.floor(np.log10(np.abs(rewards)))
        higher = decades[decades > self.tiers[0].decade]
        for decade in np.unique(higher).tolist() if len(higher) else ():
            self._add_tier(decade)
        for tier in self.tiers:
            tier.add_all(envs, rewards, terminated, discount, decades <= tier.decade)
        while self._leaves_out_many():
            del self.tiers[0]

    def _add_tier(self, decade: float) -> None:
        if decade not in [tier.decade for tier in self.tiers]:
            place = sum(tier.decade < decade for tier in self.tiers)
            below = self.tiers[place - 1]
            self.tiers.insert(place, replace(below, decade=decade, running=below.running.copy()))

    def _leaves_out_many(self) -> bool:
        """Whether the lowest tier does."""
        return self.tiers[-1].nonzero - self.tiers[0].nonzero > few_of(self.tiers[0].count)

    def summary(self) -> RewardSummary:
        """It warns as it begins to leave rewards out, and again if they turn out to recur."""
        ordinary, everything = _ordinary(self.tiers), self.tiers[-1]
        if ordinary is not everything and self._left_out is None:
            warn_of_wild(everything.furthest, ordinary.summary())
        elif ordinary is everything and everything.peak > DOMINANCE * (self._left_out or math.inf):
            warn_of_recurring(everything.summary())
        self._left_out = None if ordinary is everything else ordinary.peak
        return _summary(ordinary, everything)

    def restart(self, environments: int) -> None:
        """Keep the statistics, as new episodes begin."""
        for tier in self.tiers:
            tier.running = [0.0] * environments

    def state(self) -> dict[str, Any]:
        *lower, top = (asdict(tier) | {"running": np.asarray(tier.running).tolist()} for tier in self.tiers)
        return top | {"lower": lower}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "RewardTracker":
        top = {name: value for name, value in state.items() if name != "lower"}
        if "decade" not in top:  # Earlier releases stored the moments of all rewards alone.
            largest = max(-top["lowest"], top["highest"], 0)
            top |= {"decade": _decade(largest), "nonzero": top["count"] if largest else 0}
        tracker = cls([])
        tracker.tiers = [Tier(**values) for values in (*state.get("lower", ()), top)]
        return tracker


def summarize_rewards(rewards: np.ndarray, terminated: np.ndarray, discount: float) -> RewardSummary:
    """What `RewardTracker` would report after these steps in a row."""
    rewards = rewards.astype(np.float64)
    sizes = np.sort(np.abs(rewards))[-1 - few_of(len(rewards)) :]
    decades = sorted({_decade(size) for size in sizes.tolist()})
    tiers = [_tier_of(rewards, terminated, discount, decade) for decade in decades]
    if (ordinary := _ordinary(tiers)) is not tiers[-1]:
        warn_of_wild(tiers[-1].furthest, ordinary.summary())
    return _summary(ordinary, tiers[-1])


def combine(first: RewardSummary, second: RewardSummary) -> RewardSummary:
    """A summary that covers both."""
    widest = RewardSummary(*map(max, first, second))
    widest = widest._replace(lowest=min(first.lowest, second.lowest))
    outliers = [reward for part in (first, second) for reward in getattr(part, "outliers", ())]
    return TrimmedSummary.of(widest, outliers) if outliers else widest


def _ordinary(tiers: list[Tier]) -> Tier:
    """The tier that leaves out the wild rewards and no others. The tiers are in rising order."""
    chosen = tiers[-1]
    for tier in reversed(tiers[:-1]):
        far = chosen.largest > GAP * tier.largest and chosen.peak > DOMINANCE * tier.peak
        if far and tier.nonzero >= ENOUGH and not _pays_for_endings(chosen, tier):
            chosen = tier
    return chosen


def _pays_for_endings(upper: Tier, lower: Tier) -> bool:
    """Whether the rewards between two tiers look like a task's bonus for success, or its crash penalty."""
    endings = upper.endings - lower.endings
    bonus = upper.successes > lower.successes and upper.largest < LARGEST_BONUS * lower.peak
    # Where episodes terminate all the time, a glitch may well fall on a last step.
    return (bonus or endings > 1) and 10 * endings >= upper.endings


def _summary(ordinary: Tier, everything: Tier) -> RewardSummary:
    if ordinary is everything:
        return ordinary.summary()
    return TrimmedSummary.of(ordinary.summary(), [everything.furthest])


def _decade(reward: float) -> float:
    return math.floor(math.log10(abs(reward))) if reward else -math.inf


def _tier_of(rewards: np.ndarray, terminated: np.ndarray, discount: float, decade: float) -> Tier:
    with np.errstate(divide="ignore"):
        included = np.floor(np.log10(np.abs(rewards))) <= decade
    running, own, ends = np.where(included, rewards, 0), rewards[included], terminated[included]
    carry = np.append(0, discount * ~terminated[:-1])
    reach = 1
    while reach < len(running) and carry.max() > 1e-9:  # A scan that doubles its reach on each pass.
        running[reach:] += carry[reach:] * running[:-reach]
        carry[reach:] = carry[reach:] * carry[:-reach]
        reach *= 2
    count = len(running)
    sizes = running.mean(), running.var() * count, np.abs(running).max(), own.min(), own.max()
    mean, squares, peak, lowest, highest = map(float, sizes)
    nonzero, endings, successes = (int(rows.sum()) for rows in (own != 0, ends, ends & (own > 0)))
    return Tier(decade, [], count, mean, squares, peak, lowest, highest, nonzero, endings, successes)
