"""Writing HDF5 files so that a full disk is an error, and not a crash."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from lightning_sac.data.formats.columns import in_blocks


class _Disk(io.FileIO):
    """A file whose writes never fail. HDF5 cannot close a file after one has, and then crashes the process.

    From the first `error` on, what is written stays in memory, where HDF5 can read it back.
    """

    def __init__(self, path: Path) -> None:
        super().__init__(path, "w+")
        self.error: OSError | None = None
        self._unwritten: list[tuple[int, bytes]] = []

    def write(self, data: Any) -> int:
        rest = memoryview(data).cast("B")
        size = len(rest)
        try:
            while rest and self.error is None:
                rest = rest[super().write(rest) :]
        except OSError as error:
            self.error = error
        if rest:
            self._unwritten.append((self.tell(), bytes(rest)))
        return size

    def readinto(self, buffer: Any) -> int:
        view, start = memoryview(buffer).cast("B"), self.tell()
        count = super().readinto(view) or 0
        view[count:] = bytes(len(view) - count)
        for offset, data in self._unwritten:
            low, high = max(start, offset), min(start + len(view), offset + len(data))
            if low < high:
                view[low - start : high - start] = data[low - offset : high - offset]
        return len(view)

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self.error = self.error or error
            return size or 0

    def check(self) -> None:
        if self.error is not None:
            raise self.error


class OutputFile(h5py.File):
    def __init__(self, disk: _Disk, **options: Any) -> None:
        super().__init__(disk, "w", **options)
        self._disk = disk

    def write_rows(self, name: str, array: np.ndarray, rows: np.ndarray) -> None:
        """Store `array[rows]`, without holding all of it in memory."""
        stored, start = self.create_dataset(name, (len(rows), *array.shape[1:]), array.dtype), 0
        for block in in_blocks(array, rows):
            stored[start : start + len(block)] = block
            start += len(block)
            self._disk.check()


@contextmanager
def create_file(path: Path, **options: Any) -> Iterator[OutputFile]:
    """Raises the disk's `OSError`, if it had one, and closes the file properly all the same."""
    with _Disk(path) as disk:
        with OutputFile(disk, **options) as file:
            yield file
        disk.check()
