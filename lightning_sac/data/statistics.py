"""Statistics of the training rows."""

import math
import warnings
from dataclasses import replace
from typing import Any

import numpy as np

from lightning_sac.core.outliers import GAP, few_of, find_outliers
from lightning_sac.core.spec import Feature, is_image, mask_key
from lightning_sac.data.episodes import EpisodeTable

LEAST_REACH, MARGIN = 5.0, 1.5
"""A state is clipped at so many deviations, or at so many times the furthest in the data if that is more."""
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
            real = arrays[mask_key(key)][some].astype(bool)
            features[key] = Feature(shape, "points", *_moments(values[real]))
        elif image:
            low, high, mean, std = _moments(values.reshape(-1, 1))
            low, high = ([0.0], [255.0]) if values.dtype == np.uint8 else (low, high)
            features[key] = Feature(shape, "image", low, high, mean, std)
        else:
            features[key] = _describe_state(key, shape, values.reshape(len(some), math.prod(shape)))
    return dict(sorted(features.items()))


def _describe_state(key: str, shape: tuple[int, ...], values: np.ndarray) -> Feature:
    """From `[N, size]` values, leaving out the outliers."""
    if not len(values):
        return Feature(shape)
    low, high, mean, std = moments = np.array(_moments(values))
    # Outliers are few and make up most of the variance, so they lie many deviations out.
    most = min(max(few_of(len(values)), len(values) // 100), len(values) // 4)
    suspect = np.maximum(high - mean, mean - low) > min(GAP, math.sqrt(len(values) / (most or 1)) / 2) * std
    found = []
    for element in np.flatnonzero(suspect):
        column = values[:, element]
        if 0 < (outliers := find_outliers(column)).sum() <= most:
            moments[:, element] = np.ravel(_moments(column[~outliers, None]))
            found.append((element, max(column[outliers].tolist(), key=abs)))
    if found:
        element, value = found[0]
        warnings.warn(
            f"The observation {key!r} has outliers in {len(found)} of its elements, such as {value:g} in "
            f"element {element}, whose other values run from {low[element]:.4g} to {high[element]:.4g}. They "
            "are left out of its statistics, and are clipped when it is normalised.",
            stacklevel=2,
        )
    # A sensor that ticked once has next to no deviation, so any move would be hundreds of them.
    furthest = np.maximum(high - mean, mean - low)
    for element in np.flatnonzero(furthest > LEAST_REACH * std):
        if np.mean(values[:, element] == np.median(values[:, element])) > 1 / 2:
            std[element] = furthest[element] / LEAST_REACH
    reach = np.maximum(LEAST_REACH * std, MARGIN * furthest)
    return replace(Feature(shape, "vector", *moments.tolist()), reach=reach.tolist())


def _moments(values: np.ndarray) -> list[Any]:
    """The minimum, maximum, mean and deviation of each column."""
    if not len(values):
        return [None] * 4
    columns = (values.min(0), values.max(0), values.mean(0, np.float64), values.std(0, np.float64))
    return [column.astype(float).tolist() for column in columns]
