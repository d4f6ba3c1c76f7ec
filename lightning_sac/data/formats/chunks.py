"""HDF5 and zarr read an absent chunk as a fill value, whether it was lost or left out on purpose."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import prod

import numpy as np

from lightning_sac.data.formats.columns import Column
from lightning_sac.errors import require


@dataclass(frozen=True, kw_only=True)
class Incomplete(Column):
    """A column that lacks chunks. `lost` marks them along its first two axes, and `filled` reads them too."""

    filled: Column
    lost: np.ndarray
    where: str


def with_chunks(column: Column, size: tuple[int, ...], stored: list[list[int]], where: str) -> Column:
    """`stored` has the place of each chunk that exists. Flags and rewards that are often 0 need not all."""
    shape, size = (column.length, *column.shape, 1), (*size, 1)
    grid = [-(-side // own) for side, own in zip(shape, size, strict=True)]
    if len(stored) >= prod(grid) or column.dtype == bool:
        return column
    counts = np.zeros(grid[:2], int)
    for place in stored:
        counts[(*place, 0)[:2]] += 1
    lost = (counts < prod(grid[2:])).repeat(size[0], 0).repeat(size[1], 1)[: shape[0], : shape[1]]
    if prod(column.shape) == 1 and np.count_nonzero(column.read()[~lost[:, 0]]) <= 0.75 * (~lost).sum():
        return column
    return Incomplete(**vars(guarded(column, lost.max(1), where)), filled=column, lost=lost, where=where)


def guarded(column: Column, lost: np.ndarray, where: str) -> Column:
    """It raises if one of the `[N]` `lost` rows is read."""

    def blocks(rows: np.ndarray) -> Iterator[np.ndarray]:
        require(
            not lost[rows].any(),
            f"{where} lacks chunks, which would be read as zeros. Copy the data set again. If those are its "
            "true values, save it with all chunks, as zarr does with write_empty_chunks.",
        )
        return column.blocks(rows)

    return replace(column, blocks=blocks)
