"""The spec of a task, from its data set, its environment or both."""

import logging
from dataclasses import replace
from math import prod
from typing import Any, NamedTuple

import numpy as np

from lightning_sac.core.observations import describe, match_keys, name_of, resize_images
from lightning_sac.core.spec import LARGEST_BOUND, DataSpec, Feature, height_axis
from lightning_sac.data.episodes import EpisodeTable
from lightning_sac.data.formats.options import MAX_IMAGE_SIDE
from lightning_sac.data.statistics import describe_rows
from lightning_sac.errors import UsageError, require

log = logging.getLogger(__name__)

BOUNDS_OPTIONS = "action_low and action_high (--data.action_low, --data.action_high)"


class Spaces(NamedTuple):
    """An environment's spaces as plain values."""

    observations: dict[str, Feature]
    action_low: np.ndarray
    action_high: np.ndarray


def make_spec(
    spaces: Spaces | None,
    recording: EpisodeTable | None,
    rows: np.ndarray,
    bounds: tuple[Any, Any],
    frame_stack: int = 1,
    image_size: int | list[int] | None = None,
) -> DataSpec:
    """Statistics come from `rows`; action bounds from the user, the environment, metadata or the data."""
    candidates: list[tuple[Any, Any, Any]] = [("user", *bounds)]
    if spaces is not None:
        features, like = _resized(spaces.observations, image_size), spaces.action_low
        candidates.append(("environment", spaces.action_low, spaces.action_high))
    if recording is not None:
        stored = _resized(describe_rows(recording, rows), image_size)
        if spaces is None:
            features = stored
            like = np.zeros(
                recording.actions.shape[1:],
                np.float64 if recording.actions.dtype == np.float64 else np.float32,
            )
            actions = recording.actions[rows if len(rows) else slice(None)]
            candidates.append(("metadata", recording.metadata.action_low, recording.metadata.action_high))
            candidates.append(("data", actions.min(0), actions.max(0)))
        else:
            features = _with_environment(stored, features)
            sizes = prod(recording.actions.shape[1:]), like.size
            require(
                sizes[0] == sizes[1],
                f"Actions have {sizes[0]} values in the data set and {sizes[1]} in the environment.",
            )
    source, low, high = _bounds(candidates, like.size)
    images = {key: feature for key, feature in features.items() if feature.kind == "image"}
    require(images or not image_size, f"image_size needs images, and there is none in {describe(features)}.")
    if frame_stack > 1:
        require(images, f"frame_stack stacks images, and there are none among {describe(features)}.")
        features = features | {key: replace(f, shape=(frame_stack, *f.shape)) for key, f in images.items()}
    return DataSpec(features, like.shape, low, high, like.dtype.name, source, frame_stack=frame_stack)


def conform(recording: EpisodeTable, spec: DataSpec) -> EpisodeTable:
    """The recording with the spec's shapes. Its own may differ in image size, and by axes of length 1."""
    features = spec.unstacked()
    observations = {
        key: resize_images(array, features[key]).reshape(len(array), *features[key].shape)
        for key, array in recording.observations.items()
    }
    actions = recording.actions.reshape(recording.num_rows, *spec.action_shape)
    return replace(recording, observations=observations, actions=actions)


def check_actions(recording: EpisodeTable, rows: np.ndarray, spec: DataSpec) -> None:
    """The critic cannot learn the value of actions that the actor could never take."""
    actions = recording.actions.reshape(recording.num_rows, -1)[rows]
    low, high = np.array(spec.action_low), np.array(spec.action_high)
    slack = 1e-4 * (high - low) + 1e-6 * np.maximum(abs(low), abs(high))
    if (outside := (actions < low - slack) | (actions > high + slack)).any():
        place, dimension = np.argwhere(outside)[0]
        row = rows[place]
        raise UsageError(
            f"In {recording.metadata.source}, episode {recording.episode[row]}, row {recording.index[row]}, "
            f"action dimension {dimension} is {actions[place, dimension]:g}, outside the bounds "
            f"[{low[dimension]:g}, {high[dimension]:g}] from the {spec.bounds_from}. Check the units, or "
            f"set {BOUNDS_OPTIONS}."
        )


def _bounds(candidates: list[tuple[Any, Any, Any]], size: int) -> tuple[Any, list[float], list[float]]:
    sources, ends = [], []
    for side, name in ((1, "action_low"), (2, "action_high")):
        for candidate in candidates:
            if candidate[side] is None:
                continue
            values = np.ravel(candidate[side]).astype(float)
            require(len(values) in (1, size), f"{name} has {len(values)} values, and an action has {size}.")
            unbounded = ~(np.abs(values) < LARGEST_BOUND)
            if unbounded.any() and candidate[0] == "metadata":
                continue
            require(
                not unbounded.any(),
                f"Action dimension {unbounded.argmax()} has the bound {values[unbounded.argmax()]:g} from "
                f"the {candidate[0]}. SAC explores the whole range, so give finite ones with "
                f"{BOUNDS_OPTIONS}.",
            )
            sources.append(candidate[0])
            ends.append(np.broadcast_to(values, size))
            break
    low, high = ends
    require(
        (low <= high).all(),
        f"The lower bound of action dimension {(low > high).argmax()} is above the upper.",
    )
    if "data" in sources:
        log.info(
            f"The action bounds are the data's own minimum {low.round(3).tolist()} and maximum "
            f"{high.round(3).tolist()}. To choose others, set {BOUNDS_OPTIONS}."
        )
    return "user" if "user" in sources else sources[0], low.tolist(), high.tolist()


def _resized(features: dict[str, Feature], size: int | list[int] | None) -> dict[str, Feature]:
    if size is None:
        return features
    sides = (size, size) if isinstance(size, int) else tuple(size)
    require(
        len(sides) == 2 and all(8 <= side <= MAX_IMAGE_SIDE for side in sides),
        f"image_size is one side or [height, width], from 8 to {MAX_IMAGE_SIDE} pixels, not {size}.",
    )

    def resized(feature: Feature) -> Feature:
        axis = height_axis(feature.shape)
        return replace(
            feature, shape=(*feature.shape[:axis], *sides, *feature.shape[axis:][2:]), resized=True
        )

    return {
        key: resized(feature) if feature.kind == "image" else feature for key, feature in features.items()
    }


def _with_environment(stored: dict[str, Feature], live: dict[str, Feature]) -> dict[str, Feature]:
    """The data set's keys, each with the environment's name for it and what only a space can say."""
    features = dict(stored)
    taken = {name_of(key, feature, live) for key, feature in stored.items()}
    for key, feature in stored.items():
        if name_of(key, feature, live) is None:
            alike = [name for name in live if name not in taken and _same_shape(live[name], feature)]
            if len(alike) == 1:
                features[key] = replace(feature, alias=alike[0])
                taken.add(alike[0])
                log.info(f"The environment's {alike[0]} stands for the data set's {key}.")
    try:
        names = match_keys(live, features)
    except UsageError:
        raise UsageError(
            f"The data set's observations are {describe(stored)}, but the environment gives "
            f"{describe(live)}. Choose the data set's keys with --data.read.keys, or wrap the environment."
        ) from None
    for key, name in names.items():
        own, other = features[key], live[name]
        require(
            _same_shape(own, other),
            f"{key} has the shape {own.shape} in the data set and {other.shape} in the environment.",
        )
        own = other if other.kind == "discrete" else replace(own, shape=other.shape)
        features[key] = replace(own, alias=None if name == key else name)
    return features


def _same_shape(first: Feature, second: Feature) -> bool:
    return [side for side in first.shape if side != 1] == [side for side in second.shape if side != 1]
