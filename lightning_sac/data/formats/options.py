"""The choices that a user makes when a data set is read."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any, Literal, get_args

import numpy as np

from lightning_sac.errors import UsageError

RewardFunction = Callable[[Mapping[str, np.ndarray]], Any]
Done = Literal["auto", "terminated", "truncated", "success"]
OutOfBounds = Literal["error", "clip", "keep"]
MAX_IMAGE_SIDE = 8192


def option(name: str) -> str:
    """How a message names a field of `ReadOptions`."""
    return f"the option `{name}` (--data.read.{name})"


def names_function(reward: Any) -> bool:
    return isinstance(reward, str) and re.fullmatch(r"[\w.]+:\w+", reward) is not None


def import_reward(name: str) -> RewardFunction:
    try:
        function = resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise UsageError(
            f"The reward function {name} cannot be imported ({error}). Put its folder on PYTHONPATH."
        ) from None
    _require(callable(function), "reward", "a column or a function", name)
    return function


@dataclass
class ReadOptions:
    """How to read a data set.

    Args:
        keys: The columns that form the observation. By default, all that the format calls observations.
        image_size: Resize images to this side, or to [height, width].
        episodes: The episode numbers to read, or the name of a split that the data set defines.
        skip_episodes: Episode numbers to leave out.
        done: What the data's done flag means: "terminated", "truncated", or "success" (terminated where
            the success flag is set, else truncated). "auto" takes what the data says, and warns if it
            has to assume.
        reward: Where rewards come from: a column, a success flag (1 where it is set), or a function
            from one episode's columns to that episode's rewards, as such or as "module:function".
        action: The column that holds the actions, if it is not the format's usual one.
        out_of_bounds: What to do with actions outside the declared bounds: "error", "clip" them, or
            "keep" them and forget the bounds.
        time_limit: The environment's step limit, for a flat file that does not mark timeouts.
        observation_after_action: Each row holds the observation that followed its action, as the RL
            recorder of LeRobot 0.3.3 to 0.5.1 stored it.
        cache: Keep observations in memory-mapped files (true) or in memory (false). By default, files
            are used if the observations need more than half of the free memory.
        cache_dir: The folder for those files. By default, lightning_sac in the user's cache folder.
        extras: Further columns to carry with each row, such as a cost.
    """

    keys: list[str] | None = None
    image_size: int | list[int] | None = None
    episodes: list[int] | str | None = None
    skip_episodes: list[int] | None = None
    done: Done = "auto"
    reward: str | RewardFunction | None = None
    action: str | None = None
    out_of_bounds: OutOfBounds = "error"
    time_limit: int | None = None
    observation_after_action: bool = False
    cache: bool | None = None
    cache_dir: str | None = None
    extras: list[str] | None = None

    def __post_init__(self) -> None:
        # Ranges, arrays and paths become plain values, which a checkpoint can hold.
        if self.keys is not None:
            self.keys = [self.keys] if isinstance(self.keys, str) else list(self.keys)
            _require(bool(self.keys), "keys", "at least one column", self.keys)
        if self.extras is not None:
            self.extras = [self.extras] if isinstance(self.extras, str) else list(self.extras)
        if self.episodes is not None and not isinstance(self.episodes, str):
            self.episodes = _integers("episodes", self.episodes)
        if self.skip_episodes is not None:
            self.skip_episodes = _integers("skip_episodes", self.skip_episodes)
        if self.cache_dir is not None:
            self.cache_dir = str(self.cache_dir)
        if self.image_size is not None:
            sides = _integers("image_size", self.image_size)
            valid = len(sides) in (1, 2) and all(0 < side <= MAX_IMAGE_SIDE for side in sides)
            _require(valid, "image_size", f"a side or [height, width], from 1 to {MAX_IMAGE_SIDE}", sides)
            self.image_size = sides[0] if len(sides) == 1 else sides
        for name, choices in (("done", get_args(Done)), ("out_of_bounds", get_args(OutOfBounds))):
            value = getattr(self, name)
            _require(value in choices, name, f"one of {', '.join(choices)}", value)
        _require(self.time_limit is None or self.time_limit > 0, "time_limit", "above 0", self.time_limit)

    @property
    def height_width(self) -> tuple[int, int] | None:
        if isinstance(self.image_size, int):
            return self.image_size, self.image_size
        return None if self.image_size is None else (self.image_size[0], self.image_size[1])


def _require(valid: bool, name: str, expected: str, value: Any) -> None:
    if not valid:
        raise UsageError(f"The value of {option(name)} must be {expected}, not {value!r}.")


def _integers(name: str, values: Any) -> list[int]:
    array = np.atleast_1d(sorted(values) if isinstance(values, set) else values)
    _require(array.ndim == 1 and (array.dtype.kind in "iu" or not array.size), name, "whole numbers", values)
    return array.tolist()
