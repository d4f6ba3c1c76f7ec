"""The one place that checks what an environment returns.

A value is taken if it can mean only one thing: axes of length 1 may come or go, and its type may change
where no value does. Anything else is a `BadValue`.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from lightning_sac.core.observations import (
    Arrays,
    as_array,
    as_numbers,
    leaves,
    match_keys,
    pad_points,
)
from lightning_sac.core.spec import BARE_KEY, Feature, describe, mask_key
from lightning_sac.envs.spaces import describe_space
from lightning_sac.errors import EnvironmentFailure, UsageError

FLOAT64, BOOL = np.dtype(np.float64), np.dtype(bool)
RESULTS = {
    "reset": ("observation", "info"),
    "step": ("observation", "reward", "terminated", "truncated", "info"),
}


class BadValue(EnvironmentFailure):
    """`Environments` adds the environment's name and the step to its message."""


def checked_result(result: Any, method: str) -> Sequence[Any]:
    """What `reset` or `step` returned, if it has Gymnasium's parts."""
    parts = RESULTS[method]
    if not isinstance(result, tuple | list) or len(result) != len(parts):
        given = f"{len(result)} values" if isinstance(result, tuple | list) else _show(result)
        raise BadValue(f"{method}() returned {given}; expected ({', '.join(parts)})")
    if not isinstance(result[-1], Mapping):
        raise BadValue(f"the info from {method}() is {_show(result[-1])}; expected a dict")
    return result


def checked_reward(reward: Any) -> float:
    return reward if isinstance(reward, float) else float(checked_array(reward, "the reward", (), FLOAT64))


def checked_flag(flag: Any, name: str) -> bool:
    return bool(flag if isinstance(flag, bool | np.bool_) else checked_array(flag, name, (), BOOL))


def checked_array(value: Any, name: str, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """`value` in this shape and dtype. It is a copy, because some environments reuse their arrays."""
    array = numbers(value, name)
    if array.shape != shape:
        if array.squeeze().shape != tuple(side for side in shape if side != 1):
            raise BadValue(f"{name} has the shape {array.shape}; expected {shape}")
        array = array.reshape(shape)
    if array.dtype == dtype or dtype == FLOAT64:
        return array.astype(dtype)
    with np.errstate(invalid="ignore", over="ignore"):
        cast = array.astype(dtype)
    changed = np.isinf(cast) & np.isfinite(array) if dtype.kind == "f" else cast != array
    if changed.any():
        expected = "True or False" if dtype == BOOL else f"values that {dtype} can hold"
        raise BadValue(f"{name} holds the {array.dtype} {array[changed].flat[0]:g}; expected {expected}")
    return cast


def numbers(value: Any, name: str) -> np.ndarray:
    try:
        return as_numbers(value)
    except (TypeError, ValueError):  # Also rows of several lengths, or a tensor's dtype that NumPy lacks.
        raise BadValue(f"{name} is {_show(value)}; expected real numbers") from None


class ObservationCheck:
    """From the raw observations of a space to flat dicts of arrays.

    Attributes:
        dtypes: Those that the space declares.
        wide_dtypes: Those that come out. State vectors stay float64, for `ResolutionCheck` to see.
    """

    def __init__(self, space: gym.Space[Any], max_points: int) -> None:
        described = describe_space(space, max_points)
        self.features = {key: feature for key, (feature, _) in described.items()}
        self.dtypes = {key: dtype for key, (_, dtype) in described.items()}
        self.wide_dtypes = {
            key: FLOAT64 if feature.kind == "vector" and dtype.kind == "f" else dtype
            for key, (feature, dtype) in described.items()
        }
        self._bare = list(self.features) == [BARE_KEY]

    def __call__(self, raw: Any, name: str, batch: tuple[int, ...] = ()) -> Arrays:
        """`name` says which observation it is, and `batch` is `(N,)` for that of a vector environment."""
        given = {BARE_KEY: raw} if self._bare and type(raw) is np.ndarray else self.by_key(raw, name)
        arrays = {}
        for key, value in given.items():
            feature, named = self.features[key], name if key == BARE_KEY else f"the key {key} of {name}"
            if feature.kind == "points":
                arrays[key], arrays[mask_key(key)] = pad_points(_points(value, named, feature), key, feature)
                continue
            array = checked_array(value, named, batch + feature.shape, self.wide_dtypes[key])
            if feature.kind == "discrete" or (feature.kind == "image" and _bytes_as_floats(value, array)):
                _check_bounds(array.reshape(*batch, -1), named, feature)
            arrays[key] = array
        return arrays

    def by_key(self, raw: Any, name: str) -> dict[str, Any]:
        given = dict(leaves(raw, self.features))
        wanted = {key: feature for key, feature in self.features.items() if feature.kind != "mask"}
        if given.keys() == wanted.keys():
            return given
        try:
            names = match_keys(given, wanted)
        except UsageError:
            names = {}
        if len(set(names.values())) != len(wanted):
            found = "is a single value" if list(given) == [BARE_KEY] else f"has the keys {list(given)}"
            raise BadValue(f"{name} {found}; expected {describe(wanted)}, as in the observation space")
        if spare := sorted(given.keys() - names.values()):
            raise BadValue(f"{name} has {', '.join(spare)}, and the observation space does not")
        return {key: given[own] for key, own in names.items()}


def _points(cloud: Any, name: str, feature: Feature) -> np.ndarray:
    points = numbers(getattr(cloud, "nodes", cloud), name)
    count = len(np.atleast_1d(points)) if points.size else 0
    shape = (count, feature.shape[1])
    return checked_array(points if count else np.zeros(shape), name, shape, np.dtype(np.float32))


def _bytes_as_floats(value: Any, array: np.ndarray) -> bool:
    """Such a picture most likely runs to 255 where its space ends at 1."""
    return array.dtype.kind == "f" and as_array(value).dtype.kind != "f"


def _check_bounds(flat: np.ndarray, name: str, feature: Feature) -> None:
    if feature.low is None or feature.high is None:
        return
    if (outside := (flat < feature.low) | (flat > feature.high)).any():
        low, high = (np.broadcast_to(end, flat.shape)[outside][0] for end in (feature.low, feature.high))
        raise BadValue(f"{name} holds {flat[outside][0]:g}; expected {low:g} to {high:g}")


def _show(value: Any) -> str:
    return f"{' '.join(repr(value).split())[:60]} ({type(value).__name__})"
