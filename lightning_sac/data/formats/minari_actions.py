"""Minari's action spaces, to and from the flat actions that we store."""

from collections.abc import Iterator
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from lightning_sac.core import actions
from lightning_sac.core.actions import ActionPart, flat_dtype
from lightning_sac.data.episodes import Metadata
from lightning_sac.data.formats.columns import Column
from lightning_sac.data.formats.parsing import check_size, declared_shape, entry, keyword, reading
from lightning_sac.errors import UsageError

MAX_NESTING = 32
CHOICES = ("discrete", "multidiscrete", "multibinary")


def describe_actions(space: dict[str, Any], where: Path) -> dict[str, Any]:
    """The fields of `Metadata` that an action space decides."""
    parts, lows, highs, discrete = list[ActionPart](), list[float](), list[float](), list[int]()
    for path, leaf in _leaves(space, (), where):
        kind = keyword(leaf, "type", where, "")
        if kind not in ("box", *CHOICES):
            return {}
        with reading(f"{where}, `action_space`,"):
            low, high = _bounds(kind, leaf, where)
            dtype = np.dtype(leaf.get("dtype", "float32" if kind == "box" else "int8")).name if path else ""
        start = sum(part.size for part in parts)
        discrete += range(start, start + low.size) if kind in CHOICES else ()
        parts.append(ActionPart(path, low.shape, dtype))
        lows, highs = lows + low.ravel().tolist(), highs + high.ravel().tolist()
    fields = {"discrete_actions": discrete, "action_parts": [part for part in parts if part.path]}
    return fields | ({"action_low": lows, "action_high": highs} if np.isfinite([lows, highs]).all() else {})


def joined_actions(columns: dict[str, Column], parts: list[ActionPart], where: Path) -> Column:
    """The flat actions of a Dict or Tuple space."""
    own = []
    for part in parts:
        column = columns.get(f"actions.{part.name}")
        if column is None or prod(column.shape) != part.size:
            raise UsageError(f"{where} declares the action {part.name} {part.shape}, which is not stored so.")
        own.append(column.reshape((part.size,)))
    dtype = flat_dtype(parts)

    def blocks(rows: np.ndarray) -> Iterator[np.ndarray]:
        yield np.concatenate([column.read(rows) for column in own], axis=1).astype(dtype)

    return Column(own[0].length, (sum(part.size for part in parts),), dtype, blocks)


def choice_space(stored: np.ndarray, metadata: Metadata) -> dict[str, Any] | None:
    """The space of actions that are all choices, if their bounds are known."""
    shape, low, high = stored.shape[1:], metadata.action_low, metadata.action_high
    if len(metadata.discrete_actions or ()) != prod(shape) or low is None or stored.dtype.kind not in "iu":
        return None
    start = np.reshape(low, shape).astype(int)
    counts = np.reshape(high or (), shape).astype(int) - start + 1
    kind, name = ("MultiDiscrete", "nvec") if shape else ("Discrete", "n")
    return {"type": kind, "dtype": str(stored.dtype), "start": start.tolist(), name: counts.tolist()}


def _leaves(space: Any, path: actions.Path, where: Path) -> Iterator[tuple[actions.Path, Any]]:
    if len(path) > MAX_NESTING:
        raise UsageError(f"{where}: spaces are nested more than {MAX_NESTING} deep. Flatten them.")
    kind = keyword(space, "type", where, "")
    if kind == "dict":
        members: Any = sorted(entry(space, "subspaces", dict, where).items())
    elif kind == "tuple":
        members = enumerate(entry(space, "subspaces", list, where))
    else:
        yield path, space
        return
    for key, member in members:
        yield from _leaves(member, (*path, key), where)


def _bounds(kind: str, space: dict[str, Any], where: Path) -> tuple[np.ndarray, np.ndarray]:
    if kind == "box":
        shape = declared_shape(space, where)
        low, high = (np.broadcast_to(np.array(space[name], float), shape) for name in ("low", "high"))
        return low, high
    if kind == "multibinary":
        check_size(where, 1, shape := tuple(np.atleast_1d(space["n"]).tolist()))
        return np.zeros(shape), np.ones(shape)
    counts = np.array(space["n" if kind == "discrete" else "nvec"], float)
    low = np.broadcast_to(np.array(space.get("start", 0), float), counts.shape)
    return low, np.asarray(low + counts - 1)
