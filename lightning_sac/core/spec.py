"""All that the learner knows about the data, as plain values that are saved with it."""

from dataclasses import dataclass, replace
from math import prod
from pkgutil import resolve_name
from typing import Any, Literal

import numpy as np

from lightning_sac.core.options import as_group, validated
from lightning_sac.errors import require

BARE_KEY = "observation"
"""The key of an observation that is a single array."""

LARGEST_BOUND = 1e30
"""A bound beyond this stands for infinity, as the largest float32 does in many environments."""

Kind = Literal["vector", "image", "discrete", "points", "mask"]


@dataclass(frozen=True)
class Feature:
    """One observation key. Statistics are flat lists: one value an element, or one for a whole image.

    Attributes:
        shape: The shape of one observation, as the networks get it.
        kind: `points` are the rows of a padded `[P, D]` array, and a `mask` marks the real ones.
        low: The smallest values in the training rows, or the environment's finite bounds.
        high: The largest ones. For a `discrete` key, `low` to `high` are the categories.
        mean: The mean of the training rows.
        std: Their standard deviation.
        alias: The environment's name for this key, where the data set has another.
        resized: Images of another size are brought to this one.
        reach: How far from its mean an element may lie before `mean_std` and `min_max` clip it.
    """

    shape: tuple[int, ...]
    kind: Kind = "vector"
    low: list[float] | None = None
    high: list[float] | None = None
    mean: list[float] | None = None
    std: list[float] | None = None
    alias: str | None = None
    resized: bool = False
    reach: list[float] | None = None

    @property
    def size(self) -> int:
        return prod(self.shape)


@dataclass(frozen=True)
class DataSpec:
    """The observations and actions of a task.

    Attributes:
        observations: Each key's description, in sorted order.
        action_shape: The shape of one action in the environment.
        action_low: Flat lower bounds, in the environment's units.
        action_high: Flat upper bounds.
        action_dtype: The dtype that the environment takes.
        bounds_from: Where the action bounds come from.
        mode: Whether batches come from a data set, an environment or both.
        frame_stack: If above 1, images have this many frames on a first axis, the newest last.
        action_repeat: Steps of the bare environment that each action is held for.
    """

    observations: dict[str, Feature]
    action_shape: tuple[int, ...]
    action_low: list[float]
    action_high: list[float]
    action_dtype: str = "float32"
    bounds_from: Literal["user", "environment", "metadata", "data"] = "environment"
    mode: Literal["offline", "online", "mixed"] = "online"
    frame_stack: int = 1
    action_repeat: int = 1

    @property
    def action_size(self) -> int:
        return prod(self.action_shape)

    @property
    def image_keys(self) -> list[str]:
        return [key for key, feature in self.observations.items() if feature.kind == "image"]

    @property
    def stacked_keys(self) -> list[str]:
        return self.image_keys if self.frame_stack > 1 else []

    def unstacked(self) -> dict[str, Feature]:
        """The observations as an environment gives them, one frame at a time."""
        single = {key: self.observations[key] for key in self.stacked_keys}
        return self.observations | {key: replace(f, shape=f.shape[1:]) for key, f in single.items()}

    def clip(self, actions: np.ndarray) -> np.ndarray:
        """`[B, ...]` actions inside the bounds, in the environment's shape and dtype."""
        flat = np.minimum(np.maximum(actions.reshape(len(actions), -1), self.action_low), self.action_high)
        if np.dtype(self.action_dtype).kind in "iu":
            flat = flat.round()
        return flat.reshape(-1, *self.action_shape).astype(self.action_dtype)

    @classmethod
    def from_spaces(cls, observation_space: Any, action_space: Any, max_points: int = 128) -> "DataSpec":
        """The spec of a Gymnasium environment. `max_points` limits a Sequence or Graph observation."""
        # The learner runs without Gymnasium, so the code that knows spaces is imported only here.
        return resolve_name("lightning_sac.envs.spaces:spec_of")(observation_space, action_space, max_points)

    @classmethod
    def from_plain(cls, values: dict[str, Any]) -> "DataSpec":
        """From stored values, which are checked."""
        features = validated(dict[str, dict[str, Any]], values["observations"], "observations")
        observations = {
            key: as_group(Feature, feature, key, stored=True) for key, feature in features.items()
        }
        spec = as_group(cls, values | {"observations": {}}, "spec", stored=True)
        fitting = len(spec.action_low) == len(spec.action_high) == spec.action_size
        require(fitting and np.dtype(spec.action_dtype).kind in "fiu", "The stored actions are damaged.")
        return replace(spec, observations=observations)


def mask_key(key: str) -> str:
    """The key that marks the real rows of a padded point set."""
    return f"{key}.mask"


def height_axis(shape: tuple[int, ...]) -> int:
    """Where an image's height is, counted from the end: -3 for `...HWC`, and -2 for `...HW`."""
    return -3 if len(shape) >= 3 and shape[-1] < min(shape[-3:-1]) else -2


def is_image(shape: tuple[int, ...], dtype: np.dtype) -> bool:
    """Whether an array is a picture: bytes with two sides of 8 or more, or any `HWC` or `CHW` from 16."""
    if dtype == np.uint8:
        return sum(side >= 8 for side in shape) >= 2
    if len(shape) < 3:
        return False
    first, middle, last = shape[-3:]
    return middle >= 16 and min(first, last) in (1, 3, 4) and max(first, last) >= 16
