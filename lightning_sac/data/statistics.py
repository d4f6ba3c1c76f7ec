"""Statistics of the training rows."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from lightning_sac.core.batch import RewardSummary
from lightning_sac.core.spec import Feature, is_image, mask_key
from lightning_sac.data.episodes import EpisodeTable

MAX_VALUES = 2**25
"""More values of one key than this are thinned out evenly, so a huge set is not read for its mean."""


def describe_rows(recording: EpisodeTable, rows: np.ndarray) -> dict[str, Feature]:
    """Each observation key's kind and shape, with its statistics over `rows`."""
    arrays = recording.observations
    clouds = [key for key, array in arrays.items() if array.ndim == 3 and mask_key(key) in arrays]
    features = {mask_key(key): Feature(arrays[key].shape[1:2], "mask") for key in clouds}
    for key in arrays.keys() - features.keys():
        shape = arrays[key].shape[1:]
        image = key not in clouds and is_image(shape, arrays[key].dtype)
        budget = MAX_VALUES // 8 if image else MAX_VALUES
        some = rows[:: math.ceil(len(rows) * math.prod(shape) / budget) or 1]
        values = np.asarray(arrays[key][some])
        if key in clouds:
            features[key] = Feature(
                shape, "points", *_moments(values[arrays[mask_key(key)][some].astype(bool)])
            )
        elif image:
            low, high, mean, std = _moments(values.reshape(-1, 1))
            low, high = ([0.0], [255.0]) if values.dtype == np.uint8 else (low, high)
            features[key] = Feature(shape, "image", low, high, mean, std)
        else:
            features[key] = Feature(shape, "vector", *_moments(values.reshape(len(some), math.prod(shape))))
    return dict(sorted(features.items()))


def summarize_rewards(rewards: np.ndarray, terminated: np.ndarray, discount: float) -> RewardSummary:
    """What `RewardTracker` would report after these steps in a row."""
    running = rewards.astype(np.float64)
    carry = np.append(0, discount * ~terminated[:-1])
    reach = 1
    while reach < len(running) and carry.max() > 1e-9:  # A scan that doubles its reach on each pass.
        running[reach:] += carry[reach:] * running[:-reach]
        carry[reach:] = carry[reach:] * carry[:-reach]
        reach *= 2
    return RewardSummary(*map(float, (running.std(), np.abs(running).max(), rewards.min(), rewards.max())))


def combine(first: RewardSummary, second: RewardSummary) -> RewardSummary:
    """A summary that covers both."""
    widest = RewardSummary(*map(max, first, second))
    return widest._replace(lowest=min(first.lowest, second.lowest))


@dataclass
class RewardTracker:
    """Follows the discounted sum of past rewards in each environment, as a guide to the size of values.

    The sum restarts on termination only, since values bootstrap through a time limit too.
    """

    running: list[float]
    count: int = 0
    mean: float = 0.0
    squares: float = 0.0
    peak: float = 0.0
    lowest: float = math.inf
    highest: float = -math.inf

    def add(self, env: int, reward: float, terminated: bool, discount: float) -> None:
        value = discount * self.running[env] + reward
        self.running[env] = 0.0 if terminated else value
        self.count += 1
        shift = value - self.mean
        self.mean += shift / self.count
        self.squares += shift * (value - self.mean)
        self.peak = max(self.peak, abs(value))
        self.lowest, self.highest = min(self.lowest, reward), max(self.highest, reward)

    def summary(self) -> RewardSummary:
        if not self.count:
            return RewardSummary()
        return RewardSummary(math.sqrt(self.squares / self.count), self.peak, self.lowest, self.highest)


def _moments(values: np.ndarray) -> list[Any]:
    """The minimum, maximum, mean and deviation of each column."""
    if not len(values):
        return [None] * 4
    columns = (values.min(0), values.max(0), values.mean(0, np.float64), values.std(0, np.float64))
    return [column.astype(float).tolist() for column in columns]
