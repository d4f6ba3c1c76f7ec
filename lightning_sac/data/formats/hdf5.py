"""What the formats that are built on HDF5 share."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from lightning_sac.core.spec import BARE_KEY
from lightning_sac.data.formats.chunks import with_chunks
from lightning_sac.data.formats.columns import NUMERIC_KINDS, Column
from lightning_sac.data.formats.parsing import reading

Decoder = Callable[[h5py.Dataset, str], Column | None]


def open_file(path: Path, stack: ExitStack) -> h5py.File:
    with reading(path):
        return stack.enter_context(h5py.File(path, "r"))


def find_columns(
    group: h5py.Group, where: str | Path, decoder: Decoder | None = None, scalars: bool = False
) -> dict[str, Column]:
    """Every array of numbers below `group`, with nested names joined by dots.

    With `scalars`, a single number is a column of one row. `decoder` has first pick of the arrays that
    may hold encoded files. This uses h5py's low-level calls, which take a third of the time on files with
    thousands of short episodes.
    """
    columns = {}
    with reading(where):
        for path, stored in _datasets(group.id, "", {group.id}):
            shape, dtype, label = stored.shape, stored.dtype, f"{where}, `{path}`"
            if scalars and shape == () and dtype.kind in NUMERIC_KINDS:
                columns[path.replace("/", ".")] = Column.of(h5py.Dataset(stored)[()].reshape(1))
            if not shape:
                continue
            column = decoder(h5py.Dataset(stored), label) if decoder and dtype.char in "BO" else None
            if column is None and dtype.kind in NUMERIC_KINDS:
                column = Column.sliced(shape, dtype, partial(_read_rows, group, path, shape, dtype), label)
                if stored.get_storage_size() < column.length * column.row_bytes:
                    column = _checked(column, h5py.Dataset(stored), label)
            if column is not None:
                columns[path.replace("/", ".")] = column
    return columns


def _checked(column: Column, array: h5py.Dataset, where: str) -> Column:
    """For an array that takes less room than its values: it is compressed, or not all of it was written."""
    if array.is_virtual:
        return column
    size, stored = array.chunks or array.shape, []
    if array.chunks:
        array.id.chunk_iter(lambda chunk: stored.append(np.floor_divide(chunk.chunk_offset, size).tolist()))
    return with_chunks(column, size, stored, where)


def _datasets(group: h5py.h5g.GroupID, prefix: str, seen: set[Any]) -> Iterator[tuple[str, Any]]:
    """Links are followed, as they are how files give one array two names. A group is entered once."""
    for name in group:
        path = prefix + name.decode()
        if group.links.get_info(name).type != h5py.h5l.TYPE_HARD and h5py.Group(group).get(name) is None:
            continue
        node = h5py.h5o.open(group, name)
        if isinstance(node, h5py.h5d.DatasetID):
            yield path, node
        elif isinstance(node, h5py.h5g.GroupID) and node not in seen:
            seen.add(node)
            yield from _datasets(node, f"{path}/", seen)


def _read_rows(
    group: h5py.Group, path: str, shape: tuple[int, ...], dtype: np.dtype, start: int, stop: int
) -> np.ndarray:
    """Opens the array anew, since thousands of open ones would each keep a cache of chunks."""
    stored = h5py.h5d.open(group.id, path.encode())
    values = np.empty((stop - start, *shape[1:]), dtype)
    if values.size:
        space = stored.get_space()
        space.select_hyperslab((start, *[0] * len(shape[1:])), values.shape)
        stored.read(h5py.h5s.create_simple(values.shape), space, values)
    return values


def take_group(columns: dict[str, Column], name: str) -> dict[str, Column]:
    """Remove the array or group `name` from `columns`, and return it under observation keys."""
    if name in columns:
        return {BARE_KEY: columns.pop(name)}
    members = [member for member in columns if member.startswith(f"{name}.")]
    return {member.removeprefix(f"{name}."): columns.pop(member) for member in members}
