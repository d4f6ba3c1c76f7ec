"""What a reader makes of a data set, before the user's options apply and before any image is decoded."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from enum import IntEnum
from pathlib import Path
from typing import Any

import numpy as np

from lightning_sac.data.episodes import EpisodeTable, Metadata, last_rows
from lightning_sac.data.formats.columns import Column, block_rows
from lightning_sac.data.formats.names import ZERO_AT_TERMINALS
from lightning_sac.errors import UsageError


class Link(IntEnum):
    """Where a row's next observation is."""

    NEXT_ROW = 0
    STORED = 1
    UNKNOWN = 2


@dataclass
class OpenDataset:
    """An open data set. Every column and array has one row for each stored action.

    Attributes:
        files: The files whose change makes a cache stale.
        observations: The columns that form the observation unless the user chooses others.
        columns: All other columns.
        action: The name of the usual action column, or those of its parts.
        reward: The name of the usual reward column, which may be absent.
        episode: Each row's episode number.
        link: Each row's `Link`.
        terminated: Terminals, as far as the data tells.
        truncated: Ends that the data itself calls timeouts.
        done: Further ends, of which the data does not say that they are timeouts.
        assumed: The name of the flag that `terminated` was taken from, if it has to serve for timeouts too.
        doubted: That of a flag which is meant to leave timeouts out, in a file that anyone may have written.
        unmarked: Whether nothing would show an episode that met a time limit.
        ours: Whether we wrote the data, so that its flags are settled.
        next_observations: The next observation of each key, readable at the rows whose link is `STORED`.
        as_observations: Columns that are aligned differently when they are chosen as observations.
        index: Each row's number for index pickles, if it is not its position.
        present: False at rows that cannot be read at all.
        splits: The episode numbers of each named split.
        faults: Why an episode cannot be read. That is an error only if the episode is wanted.
        missing: Why a declared observation cannot be read.
        stored_names: The full name of each observation whose key leaves out a group or a prefix.
        bookkeeping: The columns that the reader itself has used, such as flags and frame numbers.
        unaligned: Arrays of numbers that have no row for each step, and so cannot be chosen.
        tabular: Whether the chosen observations form one vector, as the columns of a table do.
        after_action: Whether each row holds the observation that followed its action.
    """

    metadata: Metadata
    files: list[Path]
    observations: dict[str, Column]
    columns: dict[str, Column]
    action: str | list[str]
    reward: str
    episode: np.ndarray
    link: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    done: np.ndarray | None = None
    assumed: str | None = None
    next_observations: dict[str, Column] = field(default_factory=dict)
    as_observations: dict[str, Column] = field(default_factory=dict)
    index: np.ndarray | None = None
    task: np.ndarray | None = None
    present: np.ndarray | None = None
    splits: dict[str, list[int]] = field(default_factory=dict)
    faults: dict[int, str] = field(default_factory=dict)
    missing: dict[str, str] = field(default_factory=dict)
    doubted: str | None = None
    unmarked: bool = False
    ours: bool = False
    stored_names: dict[str, str] = field(default_factory=dict)
    bookkeeping: set[str] = field(default_factory=set)
    unaligned: list[str] = field(default_factory=list)
    tabular: bool = False
    after_action: bool = False

    def described(self, **metadata: Any) -> "OpenDataset":
        return replace(self, metadata=replace(self.metadata, **metadata))

    def success(self) -> np.ndarray | None:
        names = success_columns(self.columns)
        return read_flag(self.columns, names[0], self.metadata.source) if names else None


def success_columns(names: Iterable[str]) -> list[str]:
    """Those that a success flag goes by."""
    return [name for name in names if name.rpartition(".")[2].lower() in ("success", "is_success")]


def first_rows(last: np.ndarray) -> np.ndarray:
    """For each row, the first row of its episode, given the mask of last rows."""
    return np.maximum.accumulate(np.where(np.roll(last, 1), np.arange(len(last)), 0))


def links_at_ends(episode: np.ndarray, link: Link) -> np.ndarray:
    """Links for rows that follow one another, with `link` on each episode's last."""
    return np.where(last_rows(episode), link, Link.NEXT_ROW).astype(np.int8)


def links_of(recording: EpisodeTable) -> np.ndarray:
    link = np.where(recording.successor >= recording.num_rows, Link.STORED, Link.UNKNOWN).astype(np.int8)
    link[recording.followed] = Link.NEXT_ROW
    return link


def read_scalars(
    columns: dict[str, Column], name: str, where: str, rows: np.ndarray | None = None
) -> np.ndarray:
    column = columns[name]
    if column.row_bytes != column.dtype.itemsize:
        raise UsageError(
            f"{where}: `{name}` must hold one value a row, but its rows have shape {column.shape}."
        )
    return column.read(rows).reshape(-1)


def read_flag(columns: dict[str, Column], name: str, where: str) -> np.ndarray:
    """A column of booleans or of numbers, as true at the ends. An absent column is all false."""
    if name not in columns:
        return np.zeros(next(iter(columns.values())).length, bool)
    values = read_scalars(columns, name, where)
    if np.isnan(values).any():
        raise UsageError(
            f"{where}: the flag `{name}` is NaN in row {np.isnan(values).argmax()}. Set it to 0 or 1."
        )
    return values == 0 if name.lower() in ZERO_AT_TERMINALS else values != 0


def differs_from_next_row(
    observations: dict[str, Column], next_observations: dict[str, Column], rows: np.ndarray
) -> np.ndarray:
    """For each of `rows`: is its stored next observation something other than the next row's observation?"""
    differs = np.zeros(len(rows), bool)
    for key, column in next_observations.items():
        step = block_rows(column.shape, column.dtype)
        for start in range(0, len(rows), step):
            some = rows[start : start + step]
            unequal = column.read(some) != observations[key].read(some + 1)
            differs[start : start + step] |= unequal.reshape(len(some), -1).any(axis=1)
    return differs
