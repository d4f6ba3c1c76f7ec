"""Reading Minari data sets, stored as HDF5, Arrow or Parquet, with raw or JPEG images.

The files are read directly. Minari's loader would build the environment that the metadata names when the
spaces are missing, which runs code that a data file chose, and it fails on older files with raw images.
"""

import re
import warnings
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from lightning_sac.data.episodes import Metadata
from lightning_sac.data.formats import hdf5, images, supplement
from lightning_sac.data.formats.columns import Column
from lightning_sac.data.formats.episodic import Episode, count_steps, join
from lightning_sac.data.formats.minari_actions import MAX_NESTING, describe_actions, joined_actions
from lightning_sac.data.formats.options import ReadOptions, option
from lightning_sac.data.formats.parsing import (
    declared_shape,
    entry,
    keyword,
    listing,
    parse_object,
    read_json,
    reading,
)
from lightning_sac.data.formats.source import Link, OpenDataset, links_at_ends, read_flag
from lightning_sac.errors import UsageError, require

STANDARD = {"observations": 1, "actions": 0, "rewards": 0, "terminations": 0, "truncations": 0}
VERSIONS = ("0.4", "0.5", "0.6")
STORAGES = ("hdf5", "arrow", "parquet")
SPACES = ("box", "dict", "tuple", "discrete", "multidiscrete", "multibinary", "text")
INCOMPLETE = "If a download or a copy was interrupted, delete the incomplete folder and get it again."


def open_source(root: Path, options: ReadOptions, stack: ExitStack) -> OpenDataset:
    data = root / "data" if (root / "data").is_dir() else root
    main, where = data / "main_data.hdf5", data / "metadata.json"
    if where.is_file():
        record = read_json(where)
    elif not main.is_file():
        raise UsageError(f"{where} is missing. {INCOMPLETE}")
    else:  # Minari 0.4 kept it in the file
        with reading(where := main):
            attributes = hdf5.open_file(main, stack).attrs.items()
            record = {
                name: value.item() if isinstance(value, np.generic) else value for name, value in attributes
            }
        if "action_space" not in record:
            warnings.warn(
                f"{data} has no metadata.json, so its action bounds are unknown. {INCOMPLETE}", stacklevel=2
            )
    version = entry(record, "minari_version", str, where, None)
    storage = keyword(record, "data_format", where, "hdf5")
    if version is not None and not any(re.search(rf"(?<![\d.]){known}(?!\d)", version) for known in VERSIONS):
        raise UsageError(
            f"{where} has the Minari version {version[:20]}, and {listing(VERSIONS)} can be read. Download a "
            "current version of the data set; if it is newer than those, upgrade lightning-sac."
        )
    if storage not in STORAGES:
        raise UsageError(
            f"{where} has the data format {storage[:20]}. Save it as one of {listing(STORAGES)}."
        )
    if storage == "hdf5":
        files, episodes = [main], _hdf5_episodes(main, stack)
    else:
        shapes = _shapes(_embedded(record, "observation_space", where), "observations", where)
        shapes |= _shapes(_embedded(record, "action_space", where), "actions", where)
        files, episodes = _arrow_episodes(data, storage, shapes)
    require(
        (declared := entry(record, "total_episodes", int, where, 0)) <= len(episodes) or options.episodes,
        f"{where} declares {declared} episodes, but {len(episodes)} are stored. {INCOMPLETE} To read those, "
        f"name them with {option('episodes')}.",
    )

    joined = join(episodes, STANDARD, data)
    at_step, after_step = joined.at_step, joined.after_step
    observations = hdf5.take_group(at_step, "observations")
    next_observations = hdf5.take_group(after_step, "observations")
    actions = describe_actions(_embedded(record, "action_space", where), where)
    if parts := actions.get("action_parts"):
        at_step["actions"] = joined_actions(at_step, parts, where)
    env_id = entry(_embedded(record, "env_spec", where), "id", str, where, None)
    source = OpenDataset(
        Metadata("minari", str(root), env_id=env_id, version=version, **actions),
        files=files,
        observations=observations,
        next_observations=next_observations | after_step,
        # An info is an outcome, such as success, unless the user picks it as an observation.
        columns=at_step | after_step,
        as_observations={name: at_step[name] for name in after_step},
        action="actions",
        reward="rewards",
        episode=joined.episode,
        link=links_at_ends(joined.episode, Link.STORED),
        terminated=read_flag(at_step, "terminations", str(root)),
        truncated=read_flag(at_step, "truncations", str(root)),
        faults=joined.faults,
        bookkeeping={"terminations", "truncations"},
    )
    return supplement.apply_file(source, data, stack)


def _embedded(record: dict[str, Any], name: str, where: Path) -> dict[str, Any]:
    """An object that Minari stores as JSON text inside the JSON."""
    if isinstance(record.get(name), dict):
        return record[name]
    return parse_object(entry(record, name, str, where, "{}"), f"{where}, `{name}`,")


def _shapes(space: Any, name: str, where: Path, depth: int = 0) -> dict[str, tuple[int, ...]]:
    """The shape of each Box by its dotted name. Arrow stores them flat."""
    if depth > MAX_NESTING:
        raise UsageError(f"{where}: spaces are nested more than {MAX_NESTING} deep. Flatten them.")
    kind = keyword(space, "type", where, "")
    if kind not in SPACES:
        found = f"has the unknown type {kind[:20]!r}" if kind else "is not declared"
        warnings.warn(
            f"{where}: the space of `{name}` {found}, so its arrays are read flat. Correct it there.",
            stacklevel=2,
        )
    if kind == "dict":
        members = entry(space, "subspaces", dict, where).items()
    elif kind == "tuple":
        members = enumerate(entry(space, "subspaces", list, where))
    else:
        return {name: declared_shape(space, where)} if kind == "box" else {}
    return {
        n: shape
        for key, member in members
        for n, shape in _shapes(member, f"{name}.{key}", where, depth + 1).items()
    }


def _jpeg_column(
    length: int, first: bytes, read: Callable[[np.ndarray], Iterable[bytes]], where: str
) -> Column:
    def pixels(data: bytes) -> np.ndarray:
        picture = images.decode(data, where)
        return picture[..., 0] if picture.shape[2] == 1 else picture

    shape = pixels(first).shape
    return Column(
        length, shape, images.UINT8, lambda rows: images.stacked(map(pixels, read(rows)), shape, where)
    )


def _hdf5_episodes(path: Path, stack: ExitStack) -> list[Episode]:
    file = hdf5.open_file(path, stack)
    episodes = []
    with reading(path):
        for name, group in file.items():
            if match := re.fullmatch(r"episode_(\d{1,18})", name):
                where = f"{path}, episode {int(match[1])}"
                found = hdf5.find_columns(group, where, _hdf5_jpeg)
                columns = {re.sub(r"\._index_(\d+)", r".\1", key): column for key, column in found.items()}
                episodes.append(Episode(int(match[1]), count_steps(columns), columns, str(path)))
    return sorted(episodes, key=lambda episode: episode.number)


def _hdf5_jpeg(node: h5py.Dataset, where: str) -> Column | None:
    """The bytes tell: the flag `jpeg_encoding` came a release after the encoding did."""
    rows_of_bytes = h5py.check_vlen_dtype(node.dtype) == np.uint8 or (
        node.dtype == np.uint8 and node.ndim == 2
    )
    if (
        not rows_of_bytes
        or not len(node)
        or not (first := node[0].tobytes()).startswith(b"\xff\xd8\xff\xe0\0\x10JFIF")
    ):
        return None
    file, path = node.file, node.name

    def read(rows: np.ndarray) -> Iterable[bytes]:
        with reading(where):
            stored = file[path]
            yield from (stored[row].tobytes() for row in rows)

    return _jpeg_column(len(node), first, read, where)


def _arrow_episodes(
    data: Path, storage: str, shapes: dict[str, tuple[int, ...]]
) -> tuple[list[Path], list[Episode]]:
    folders = sorted(
        (int(folder.name), folder) for folder in data.iterdir() if re.fullmatch(r"\d{1,18}", folder.name)
    )
    files, episodes = [], []
    for number, folder in folders:
        path, notes = folder / f"part-0.{storage}", folder / "metadata.json"
        columns = _arrow_columns(path, shapes, f"{path}, episode {number}")
        steps = count_steps(columns) - 1
        for name, column in columns.items():
            if STANDARD.get(name.partition(".")[0]) == 0:
                columns[name] = replace(column, length=column.length - 1)  # the last row is padding
        steps = entry(read_json(notes), "total_steps", int, notes, steps) if notes.is_file() else steps
        files.append(path)
        episodes.append(Episode(number, steps, columns, str(path)))
    return files, episodes


def _arrow_columns(path: Path, shapes: dict[str, tuple[int, ...]], where: str) -> dict[str, Column]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    from lightning_sac.data.formats import arrow

    def load(fields: list[str] | None) -> pa.Table:
        with reading(path):
            if path.suffix == ".parquet":
                with pq.ParquetFile(path) as file:
                    table = file.read(fields, use_threads=False)
            else:
                with pa.memory_map(str(path)) as mapped:
                    table = pa.ipc.open_file(mapped).read_all()
            while any(pa.types.is_struct(kind) for kind in table.schema.types):
                table = table.flatten()
            return table

    def column(name: str, stored: pa.ChunkedArray) -> Column | None:
        def values(rows: np.ndarray) -> pa.Array:
            return load([name.partition(".")[0]])[name].take(rows).combine_chunks()

        if len(stored) and pa.types.is_binary(stored.type):
            return _jpeg_column(len(stored), stored[0].as_py(), lambda rows: values(rows).to_pylist(), where)
        if (dtype := arrow.number_dtype(stored.type)) is None:
            return None
        shape = shapes.get(name, arrow.first_shape(stored.slice(0, 1).combine_chunks()))

        def read(start: int, stop: int) -> np.ndarray:
            rows = np.arange(start, stop)
            return arrow.to_numpy(values(rows), shape, rows, lambda row: f"{where}: `{name}` in row {row}")

        return Column.sliced((len(stored), *shape), dtype, read, where)

    table = load(None)
    found = {name: column(name, table[name]) for name in table.column_names}
    return {name: column for name, column in found.items() if column is not None}
