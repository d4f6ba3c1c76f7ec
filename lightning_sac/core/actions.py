"""Actions of a Dict or Tuple space, which buffers and files hold as one flat vector."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from lightning_sac.errors import UsageError, require

Path = tuple[str | int, ...]


@dataclass(frozen=True)
class ActionPart:
    """One array of an action. Its `path` has a key for each Dict on the way, and an index for each Tuple."""

    path: Path
    shape: tuple[int, ...]
    dtype: str

    @property
    def name(self) -> str:
        return ".".join(map(str, self.path))

    @property
    def size(self) -> int:
        return prod(self.shape)


def members(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """The leaves of nested mappings and tuples. Keys are sorted, so that logs and spaces agree."""
    if isinstance(value, Mapping):
        require(all(isinstance(key, str) for key in value), f"An action's keys must be text: {list(value)}.")
        for key in sorted(value):
            yield from members(value[key], (*path, key))
    elif isinstance(value, tuple):
        for index, member in enumerate(value):
            yield from members(member, (*path, index))
    else:
        yield path, value


def slices(parts: Sequence[ActionPart]) -> list[slice]:
    """Where each part lies in the flat action."""
    stops = np.cumsum([part.size for part in parts]).tolist()
    return [slice(stop - part.size, stop) for part, stop in zip(parts, stops, strict=True)]


def integer_indices(parts: Sequence[ActionPart]) -> list[int]:
    """The indices in the flat action that hold whole numbers."""
    kinds = [np.dtype(part.dtype).kind for part in parts for _ in range(part.size)]
    return [index for index, kind in enumerate(kinds) if kind != "f"]


def flat_dtype(parts: Sequence[ActionPart]) -> np.dtype:
    floats = [part.dtype for part in parts if np.dtype(part.dtype).kind == "f"]
    return np.result_type(np.float32, *floats) if floats else np.dtype(np.int64)


def pack(action: Any, parts: Sequence[ActionPart], leading: tuple[int, ...] = ()) -> np.ndarray:
    """`[*leading, values]` from nested arrays or tensors."""
    columns = []
    for part in parts:
        try:
            value = action
            for key in part.path:
                value = value[key]
            array = np.asarray(value.detach().cpu() if hasattr(value, "detach") else value, float)
            columns.append(array.reshape(*leading, part.size))
        except (KeyError, IndexError, TypeError, ValueError):
            raise UsageError(
                f"An action must have the part {part.name}, as numbers of the shape {leading + part.shape}."
            ) from None
    return np.concatenate(columns, axis=-1)


def unpack(flat: np.ndarray, parts: Sequence[ActionPart]) -> Any:
    """Nested dicts and tuples of arrays from `[..., values]`."""
    leaves = {}
    for part, columns in zip(parts, slices(parts), strict=True):
        array = flat[..., columns].reshape((*flat.shape[:-1], *part.shape))
        whole = np.dtype(part.dtype).kind != "f"
        leaves[part.path] = array.round().astype(part.dtype)[()] if whole else array.astype(part.dtype)
    return _nested(leaves)


def _nested(leaves: dict[Path, Any]) -> Any:
    if () in leaves:
        return leaves[()]
    keys = dict.fromkeys(path[0] for path in leaves)
    inner = {key: _nested({p[1:]: leaf for p, leaf in leaves.items() if p[0] == key}) for key in keys}
    return inner if isinstance(next(iter(keys)), str) else tuple(inner.values())
