"""Some steps of one episode, as NumPy columns and as an Arrow batch.

A piece of `T` steps has `T + 1` rows. The last holds only the observation that the last step led to.
"""

import json
from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np
import pyarrow as pa

from lightning_sac.core.observations import Arrays
from lightning_sac.data.replay.ring import Layout
from lightning_sac.errors import UsageError, require

VERSION = 1
"""That of a piece, which waits on the actor's disk."""
OBSERVATION, EXTRA = "observation.", "extra."
FLAGS = ("terminated", "truncated", "overridden", "first", "evaluation")
"""The last three: a person took over, an episode begins, and it is played without exploration."""
SECONDS = ("interval", "age")
"""Those since the step before, or 0 for an episode's first, and those since the weights were published."""


def make_piece(steps: Sequence[dict[str, Any]], following: Arrays, layout: Layout) -> Arrays:
    """Each step has a value for each column. `following` is the last observation, without a batch axis."""
    types, piece = _types(layout), {}
    for name in steps[0]:
        last = (
            following[name.removeprefix(OBSERVATION)]
            if name.startswith(OBSERVATION)
            else np.zeros_like(steps[0][name])
        )
        dtype = types[name][1] if name in types else np.dtype(np.float32)
        piece[name] = np.array([*(step[name] for step in steps), last], dtype)
    return piece


def part_of(piece: Arrays, prefix: str, row: int) -> Arrays:
    """One row of the observation or of the extras, with a batch axis."""
    return {
        name[len(prefix) :]: column[row : row + 1]
        for name, column in piece.items()
        if name.startswith(prefix)
    }


def to_arrow(piece: Arrays) -> pa.RecordBatch:
    columns = [pa.FixedSizeListArray.from_arrays(c.ravel(), prod(c.shape[1:])) for c in piece.values()]
    fields = [
        pa.field(name, column.type, metadata={"shape": json.dumps(array.shape[1:])})
        for (name, array), column in zip(piece.items(), columns, strict=True)
    ]
    return pa.record_batch(columns, pa.schema(fields, {"lightning_sac.piece": str(VERSION)}))


def from_arrow(batch: pa.RecordBatch) -> Arrays:
    version = (batch.schema.metadata or {}).get(b"lightning_sac.piece", b"none").decode(errors="replace")
    require(
        version == str(VERSION), f"The piece has the version {version:.20}, and this release reads {VERSION}."
    )
    piece = {}
    try:
        batch.validate(full=True)
        for field, column in zip(batch.schema, batch.columns, strict=True):
            values = column.flatten().to_numpy(zero_copy_only=False, writable=True)
            piece[field.name] = values.reshape(batch.num_rows, *json.loads(field.metadata[b"shape"]))
    except (pa.ArrowException, AttributeError, KeyError, TypeError, ValueError) as error:
        raise UsageError(f"The piece is damaged: {error}") from None
    return piece


def check_piece(piece: Arrays, layout: Layout, extras: dict[str, Any], bounds: tuple[Any, Any]) -> None:
    """`extras` has the shape of each, or None until a piece has shown it."""
    types = _types(layout) | {EXTRA + name: (shape, np.dtype(np.float32)) for name, shape in extras.items()}
    require(
        piece.keys() == types.keys(), f"The piece has the columns {sorted(piece)}; expected {sorted(types)}."
    )
    for name, (shape, dtype) in types.items():
        column = piece[name]
        require(
            shape in (None, column.shape[1:]) and column.dtype == dtype,
            f"{name} is {column.dtype} of the shape {column.shape[1:]}; expected {dtype} of {shape}.",
        )
        require(dtype.kind != "f" or np.isfinite(column).all(), f"{name} holds NaN or infinity.")
    actions, ends = piece["action"][:-1], piece["terminated"] | piece["truncated"]
    require(len(actions) and not ends[:-2].any(), "A piece must hold one or more steps of one episode.")
    flat, (low, high) = actions.reshape(len(actions), -1), (np.array(end, actions.dtype) for end in bounds)
    require(((low <= flat) & (flat <= high)).all(), "An action is outside its bounds.")
    extras |= {name: piece[EXTRA + name].shape[1:] for name in extras}


def _types(layout: Layout) -> dict[str, tuple[Any, np.dtype]]:
    scalars = dict.fromkeys(FLAGS, np.dtype(bool)) | dict.fromkeys(["reward", *SECONDS], np.dtype(np.float32))
    types = {OBSERVATION + key: kind for key, kind in layout.observations.items()} | {"action": layout.action}
    return types | {name: ((), dtype) for name, dtype in scalars.items()}
