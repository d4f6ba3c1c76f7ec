"""The statistics of the learning benchmark."""

from collections.abc import Sequence

import numpy as np

WINDOW = 3


def sustained(returns: Sequence[float]) -> float:
    """The mean of the last three evaluations, or of all if there are fewer."""
    return float(np.mean(returns[-WINDOW:]))


def time_to_target(seconds: Sequence[float], returns: Sequence[float], target: float) -> float | None:
    """The time of the first evaluation at which the mean of three in a row reaches the target."""
    for end in range(WINDOW, len(returns) + 1):
        if sustained(returns[:end]) >= target:
            return seconds[end - 1]
    return None


def normalised(score: float, random: float, reference: float) -> float:
    return (score - random) / (reference - random)


def interquartile_mean(tasks: Sequence[Sequence[float]]) -> float:
    """The mean of the middle half of all runs. Each task weighs the same, however many seeds it has.

    A run that lies across a quartile counts with the part of its weight that is inside.
    """
    scores = np.concatenate(tasks)
    weights = np.concatenate([np.full(len(seeds), 1 / (len(seeds) * len(tasks))) for seeds in tasks])
    order = np.argsort(scores)
    edges = np.concatenate([[0], np.cumsum(weights[order])])
    inside = np.diff(np.clip(edges, 0.25, 0.75))
    return float(inside @ scores[order] / 0.5)


def bootstrap_interval(tasks: Sequence[Sequence[float]], draws: int = 5000) -> tuple[float, float]:
    """The 95% percentile interval of the interquartile mean, drawing seeds anew within each task."""
    rng = np.random.default_rng(0)
    drawn = [rng.choice(seeds, (draws, len(seeds))) for seeds in tasks]
    means = [interquartile_mean(draw) for draw in zip(*drawn, strict=True)]
    low, high = np.percentile(means, [2.5, 97.5])
    return float(low), float(high)
