"""A set of row numbers that is small enough for every checkpoint."""

import zlib
from dataclasses import dataclass

import numpy as np

MAX_BYTES = 2**30


@dataclass(frozen=True, eq=False)
class RowSet:
    """Runs of consecutive rows.

    Attributes:
        edges: Ascending: each run's first row, then the row after its last.
    """

    edges: np.ndarray

    @staticmethod
    def of(rows: np.ndarray) -> "RowSet":
        rows = np.sort(rows, kind="stable").astype(np.int64)
        gaps = np.flatnonzero(np.diff(rows) > 1)
        return RowSet(np.sort(np.concatenate([rows[:1], rows[gaps] + 1, rows[gaps + 1], rows[-1:] + 1])))

    def contains(self, rows: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.edges, rows, side="right") % 2 == 1

    def __or__(self, other: "RowSet") -> "RowSet":
        points = np.union1d(self.edges, other.edges)
        inside = self.contains(points) | other.contains(points)
        return RowSet(points[np.diff(inside, prepend=False)])

    def pack(self) -> bytes:
        return zlib.compress(np.diff(self.edges, prepend=0).astype("<i8").tobytes(), 1)

    @staticmethod
    def unpack(packed: bytes) -> "RowSet":
        """Raises ValueError if `pack` did not write it."""
        stream = zlib.decompressobj()
        try:
            edges = np.frombuffer(stream.decompress(packed, MAX_BYTES), "<i8").cumsum()
        except zlib.error as error:
            raise ValueError(str(error)) from None
        if not stream.eof or len(edges) % 2 or (np.diff(edges) <= 0).any():
            raise ValueError("These are no runs of rows.")
        return RowSet(edges)
