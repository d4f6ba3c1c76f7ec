"""The arrays of an NPZ file as columns. `numpy.load` would read each of them whole."""

import zipfile
from contextlib import ExitStack
from pathlib import Path
from typing import IO

import numpy as np

from lightning_sac.data.formats.columns import NUMERIC_KINDS, Column
from lightning_sac.data.formats.names import NAMES
from lightning_sac.data.formats.parsing import reading
from lightning_sac.errors import UsageError


def find_columns(path: Path, stack: ExitStack, scalars: bool = False) -> dict[str, Column]:
    """The arrays of numbers by name. With `scalars`, a single number is a column of one row."""
    columns = {}
    with reading(path):
        archive = stack.enter_context(zipfile.ZipFile(path))
        for member in archive.infolist():
            if not member.filename.endswith(".npy"):
                continue
            name = member.filename.removesuffix(".npy").replace("/", ".")
            file = stack.enter_context(archive.open(member))
            old = np.lib.format.read_magic(file) == (1, 0)
            read_header = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
            shape, fortran_order, dtype = read_header(file)
            if dtype.hasobject and any(name in names for names in NAMES.values()):
                raise UsageError(
                    f"{path}: `{name}` is a pickled array, which could run code and is never loaded. "
                    "Save it again as a plain array of numbers."
                )
            if (shape or scalars) and dtype.kind in NUMERIC_KINDS:
                column = _column(file, shape or (1,), fortran_order, dtype, f"{path}, `{name}`")
                if column.length * column.row_bytes > member.file_size:
                    raise UsageError(
                        f"{path}: `{name}` is shorter than its shape {shape}. Copy the file again."
                    )
                columns[name] = column
    return columns


def _column(
    file: IO[bytes], shape: tuple[int, ...], fortran_order: bool, dtype: np.dtype, where: str
) -> Column:
    offset = file.tell()
    row_bytes = int(np.prod(shape[1:])) * dtype.itemsize
    whole: list[np.ndarray] = []

    def read(start: int, stop: int) -> np.ndarray:
        if fortran_order:  # a row is spread over the whole file
            if not whole:
                whole.append(np.frombuffer(file.read(), dtype).reshape(shape, order="F"))
            return whole[0][start:stop]
        file.seek(offset + start * row_bytes)
        return np.frombuffer(file.read((stop - start) * row_bytes), dtype).reshape(stop - start, *shape[1:])

    return Column.sliced(shape, dtype, read, where)
