"""Putting the rows of a table into episodes, and those of an episode into the order of their steps."""

import re
import warnings
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lightning_sac.data.formats.options import option
from lightning_sac.data.formats.parsing import numeric_order
from lightning_sac.data.formats.tables.cells import Cells
from lightning_sac.errors import UsageError

LARGEST_NUMBER = 2**53


def in_order(
    cells: Cells, episode_names: list[str], step_name: str | None, guessed: bool
) -> tuple[Cells, np.ndarray | None, np.ndarray]:
    """The sorted cells, each row's episode if these columns tell it, and where steps are absent after a row.

    A step column may be `guessed` from its name.
    """
    episode = _episodes(cells, episode_names) if episode_names else None
    step = None if step_name is None else _steps(cells, step_name, guessed)
    if episode is None and step is not None and _starts_again(step):
        episode = np.append(0, np.cumsum(step[1:] < step[:-1]))
    group = np.zeros(len(cells.index), np.int8) if episode is None else episode
    same = group[1:] == group[:-1]
    if (group[1:] < group[:-1]).any() or (step is not None and (same & (step[1:] < step[:-1])).any()):
        order = np.lexsort((group,) if step is None else (step, group))
        if guessed and (order != np.argsort(group, kind="stable")).any():
            warnings.warn(
                f"The rows of {cells.where} are sorted by `{step_name}`. To confirm that or to choose "
                f"another column, set {option('step')}.",
                stacklevel=2,
            )
        cells, group, step = cells.take(order), group[order], None if step is None else step[order]
        episode, same = None if episode is None else group, group[1:] == group[:-1]
    if step is None:
        return cells, episode, np.zeros(len(group), bool)
    advance = np.diff(step)
    # A clock may be coarse or uneven, so only a counter shows repeats and gaps.
    counts = 2 * np.count_nonzero(same & (advance == 1)) > np.count_nonzero(same & (advance != 0))
    counts &= not re.search("time(?!.?step)|sec", str(step_name), re.IGNORECASE)
    if counts and (repeated := same & (advance == 0)).any():
        first, second = cells.index[repeated.argmax() :][:2] + 1
        raise UsageError(
            f"{cells.where}: rows {first} and {second} below the header have the same `{step_name}` in one "
            f"episode. Delete one, or name all columns that tell episodes apart with {option('episode')}."
        )
    gaps = np.flatnonzero(absent := same & (advance >= 2) & counts)
    if len(gaps):
        warnings.warn(
            f"{cells.where}: steps are absent in {len(gaps):,} places, such as after row "
            f"{cells.index[gaps[0]] + 1} below the header, where `{step_name}` goes from "
            f"{step[gaps[0]]:.0f} to {step[gaps[0] + 1]:.0f}. No "
            "transition crosses such a gap.",
            stacklevel=2,
        )
    return cells, episode, np.append(absent, False)


def _starts_again(step: np.ndarray) -> bool:
    return bool((step[1:] < step[:-1]).any()) and len(np.unique(step)) < len(step)


def _episodes(cells: Cells, names: list[str]) -> np.ndarray:
    """One column of whole numbers is taken as it is. Other labels are numbered in their natural order."""
    values = None
    if len(names) == 1 and cells.holds_numbers(names[0]):
        with suppress(UsageError):  # Not every label is a number.
            values = cells.column(names[0]).read().reshape(-1)
    if values is not None and values.dtype.kind == "f" and max(values.max(), -values.min()) >= LARGEST_NUMBER:
        cells.refuse(names[0], int(np.abs(values).argmax()), "a label that 15 digits can hold")
    if values is not None and (values == (numbers := values.astype(np.int64))).all():
        return numbers
    labels = pc.binary_join_element_wise(*map(cells.labels, names), "/")
    known = sorted(labels.unique().to_pylist(), key=numeric_order)
    return pc.index_in(labels, pa.array(known)).to_numpy().astype(np.int64)


def _steps(cells: Cells, name: str, guessed: bool) -> np.ndarray | None:
    if cells.holds_numbers(name):
        values = cells.column(name).read().reshape(-1)
        return values if values.dtype.kind == "f" else values.astype(np.int64)
    for kind in (pa.timestamp("ns"), pa.timestamp("ns", "UTC"), pa.duration("ns")):
        with suppress(pa.ArrowException):
            times = cells.table[name].cast(kind).cast(pa.int64())
            if times.null_count:
                cells.refuse(name, times.is_null().to_numpy().argmax())
            return times.to_numpy()
    if guessed:
        return None
    raise UsageError(
        f"{cells.where}: `{name}` cannot order the rows, since it holds neither numbers nor times such as "
        f"2026-01-31T12:00:00.5. Name another column with {option('step')}."
    )
