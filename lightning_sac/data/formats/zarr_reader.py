"""Reading Diffusion Policy's zarr layout: arrays under `data`, and `meta/episode_ends`."""

import re
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from lightning_sac.data.formats.arrays import open_arrays
from lightning_sac.data.formats.chunks import with_chunks
from lightning_sac.data.formats.columns import NUMERIC_KINDS, Column
from lightning_sac.data.formats.locate import EPISODE_ENDS, zarr_root
from lightning_sac.data.formats.names import NAMES, NEXT_FORMS
from lightning_sac.data.formats.options import ReadOptions, as_list
from lightning_sac.data.formats.parsing import listing, reading
from lightning_sac.data.formats.source import OpenDataset, success_columns
from lightning_sac.errors import UsageError, import_extra, require

CODECS = {
    *("blosc", "bz2", "gzip", "lz4", "lzma", "zlib", "zstd"),
    *(
        "adler32",
        "bitround",
        "bytes",
        "crc32",
        "crc32c",
        "delta",
        "fletcher32",
        "sharding_indexed",
        "shuffle",
        "transpose",
    ),
}
"""Those that only unpack numbers. Zarr also knows `pickle`, which runs code from the file."""


def open_source(path: Path, options: ReadOptions, stack: ExitStack) -> OpenDataset:
    zarr = import_extra("zarr", "zarr")
    with reading(path):
        if path.is_dir():
            files = sorted(file for file in path.rglob("*") if file.is_file())
            store, names = zarr.storage.LocalStore(path, read_only=True), [f.relative_to(path) for f in files]
        else:
            store, files = stack.enter_context(zarr.storage.ZipStore(path, mode="r")), [path]
            names = [Path(name) for name in stack.enter_context(zipfile.ZipFile(path)).namelist()]
    root = zarr_root(members := [name.as_posix() for name in names]) or ""
    described = (name.parent.as_posix() for name in names if name.name in (".zarray", "zarr.json"))
    columns, missing = {}, {}
    for name in sorted(name for name in described if name.startswith(f"{root}data/")):
        key = name.removeprefix(f"{root}data/").replace("/", ".")
        try:
            if column := _column(zarr, store, name, path, members):
                columns[key] = column
        except UsageError as error:  # It matters only if the array is wanted.
            missing[key] = str(error).removesuffix(".")
    ends = _column(zarr, store, root + EPISODE_ENDS, path, members)

    roles: set[Any] = {name for choices in NAMES.values() for name in choices} - {"state", "next_state"}
    roles |= {*as_list(options.action), options.reward, options.terminated, options.truncated}
    if fault := next((missing[key] for key in missing if key in roles), None):
        raise UsageError(f"{fault}.")
    if not any(key.partition(".")[0] in roles & {*NAMES["observations"]} for key in columns):
        others = roles | {*success_columns(columns), *(options.extras or ())}
        later = {form.format(key): key for key in columns for form in NEXT_FORMS}
        renamed = {key: f"observations.{key}" for key in columns.keys() - others}
        renamed |= {name: f"next_observations.{key}" for name, key in later.items() if key in renamed}
        columns = {renamed.get(key, key): column for key, column in columns.items()}
    columns["episode_terminals"] = Column.of(_last_rows(ends, columns, path))
    return replace(open_arrays(path, "zarr", columns, options), files=files, missing=missing)


def _column(zarr: Any, store: Any, name: str, path: Path, files: list[str]) -> Column | None:
    """None for a group, or for an array of anything but numbers."""
    where = f"{path}, `{name}`"
    with reading(where):
        array = zarr.open(store, path=name, mode="r")
        if not isinstance(array, zarr.Array) or not array.shape or array.dtype.kind not in NUMERIC_KINDS:
            return None
        metadata = array.metadata.to_dict()
        unknown = set(_codecs([metadata.get(key) for key in ("compressor", "filters", "codecs")])) - CODECS
        require(
            not unknown,
            f"{where} is packed with {listing(unknown)}. Save it again with Blosc, zstd or gzip.",
        )
        column = Column.sliced(array.shape, array.dtype, lambda start, stop: array[start:stop], where)
    chunks = (file.removeprefix(f"{name}/") for file in files if file.startswith(f"{name}/"))
    stored = [list(map(int, re.findall(r"\d+", own))) for own in chunks if re.fullmatch(r"c?[\d./]+", own)]
    return with_chunks(column, array.shards or array.chunks, stored, where)


def _codecs(description: Any) -> Iterator[str]:
    """The names in a description of codecs, which may be nested."""
    if isinstance(description, dict):
        yield from (
            str(description[key]).removeprefix("numcodecs.") for key in description.keys() & {"id", "name"}
        )
        description = list(description.values())
    if isinstance(description, list | tuple):
        for item in description:
            yield from _codecs(item)


def _last_rows(column: Column | None, columns: dict[str, Column], path: Path) -> np.ndarray:
    ends = np.zeros(0) if column is None else column.read().reshape(-1)
    lengths = {own.length for own in columns.values()}
    require(len(ends) and columns, f"{path} has no episode with any steps. Record some first.")
    require(
        ends[0] > 0 and (ends[1:] > ends[:-1]).all() and lengths == {ends[-1]},
        f"{path}: `{EPISODE_ENDS}` must rise to the number of rows. It ends with {listing(ends[-3:])}, and "
        f"the arrays have {listing(sorted(lengths))} rows. Repair it, or copy the data set again.",
    )
    return np.isin(np.arange(1, int(ends[-1]) + 1), ends)
