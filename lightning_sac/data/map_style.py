"""Reading a user's own map-style Dataset of transitions."""

from collections.abc import Mapping
from dataclasses import asdict, is_dataclass, replace
from typing import Any

import numpy as np

from lightning_sac.data.episodes import EpisodeTable
from lightning_sac.data.replay.buffer import ReplayBuffer
from lightning_sac.errors import UsageError, require

NAMES = {
    "observation": ("observation", "observations", "obs", "state"),
    "action": ("action", "actions"),
    "reward": ("reward", "rewards"),
    "next_observation": ("next_observation", "next_observations", "next_obs", "next_state"),
    "terminated": ("terminated", "terminal", "terminals", "done"),
    "truncated": ("truncated", "timeout", "timeouts"),
}
FORMS = (
    "A transition is (observation, action, reward, next_observation, terminated), with truncated as an "
    "optional sixth value, or a dict with those keys."
)


def read_map_style(dataset: Any) -> EpisodeTable:
    """Every item once, in order. Items whose observations line up become one episode."""
    name = type(dataset).__name__
    sized = (
        hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__") and not isinstance(dataset, Mapping)
    )
    require(sized, f"dataset must be a path, a ReplayBuffer or a map-style Dataset, not a {name}.")
    require(len(dataset), f"The data set {name} is empty.")
    buffer = ReplayBuffer(len(dataset))
    for row in range(len(dataset)):
        try:
            buffer.add(*_transition(dataset[row]))
        except UsageError as error:
            raise UsageError(f"Item {row} of {name}: {error}") from None
    recording = buffer.recording()
    return replace(recording, metadata=replace(recording.metadata, source=name))


def _transition(item: Any) -> list[Any]:
    if is_dataclass(item) and not isinstance(item, type):
        item = asdict(item)
    elif hasattr(item, "_asdict"):
        item = item._asdict()  # The order of a named tuple's fields varies between projects.
    if not isinstance(item, Mapping):
        require(isinstance(item, tuple | list) and len(item) in (5, 6), FORMS)
        values = list(item)
    else:
        keys = [next((key for key in spellings if key in item), None) for spellings in NAMES.values()]
        require(None not in keys[:5], f"{FORMS} This one has {', '.join(map(str, item))}.")
        values = [False if key is None else item[key] for key in keys]
        if keys[4] == "done" and values[5]:
            values[4] = False  # Beside a timeout flag, "done" covers both ends.
    scalars = (values[2], *values[4:])
    require(
        all(np.prod(np.shape(value)) == 1 for value in scalars), f"Reward and flags must be scalars. {FORMS}"
    )
    return values
