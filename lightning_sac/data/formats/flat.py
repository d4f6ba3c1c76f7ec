"""Flat HDF5 and NPZ files, whose episodes lie end to end: D4RL, d3rlpy, Stable Baselines and imitation."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np

from lightning_sac.core.spec import BARE_KEY
from lightning_sac.data.episodes import EpisodeTable, last_rows
from lightning_sac.data.formats import hdf5, layouts, npz, supplement
from lightning_sac.data.formats.arrays import open_arrays
from lightning_sac.data.formats.columns import Column
from lightning_sac.data.formats.episodic import is_one_episode
from lightning_sac.data.formats.hdf5_output import create_file
from lightning_sac.data.formats.names import match
from lightning_sac.data.formats.options import ReadOptions
from lightning_sac.data.formats.source import OpenDataset, read_flag
from lightning_sac.data.formats.steps import number_episodes, open_steps
from lightning_sac.errors import UsageError


def open_hdf5(path: Path, options: ReadOptions, stack: ExitStack) -> OpenDataset:
    file = hdf5.open_file(path, stack)
    columns = hdf5.find_columns(file, path, scalars=True)
    if not hdf5.take_group(columns, supplement.GROUP):
        flag = columns.pop("discrete_action", None)  # d3rlpy 1
        source = _open(path, "hdf5", columns, options, stack)
        return source if flag is None else source.described(discrete_actions=[0] if flag.read().any() else [])
    source = open_steps(path, "hdf5", columns, options)
    # Here both flags on one row mean both, as they do in Gymnasium.
    source = replace(source, terminated=read_flag(source.columns, "terminals", str(path)))
    source = supplement.apply(source, file[supplement.GROUP], path)
    return replace(source, episode=number_episodes(last_rows(source.episode)))


def open_npz(path: Path, options: ReadOptions, stack: ExitStack) -> OpenDataset:
    columns = npz.find_columns(path, stack, scalars=True)
    if {"acts", "indices"} <= columns.keys():
        return _imitation(path, columns, options)
    return _open(path, "npz", columns, options, stack)


def _open(
    path: Path, format: str, columns: dict[str, Column], options: ReadOptions, stack: ExitStack
) -> OpenDataset:
    if not (options.episode or options.step) and is_one_episode(path, columns):
        return layouts.files(path, options, stack)
    return open_arrays(path, format, columns, options)


def write(recording: EpisodeTable, path: Path) -> None:
    runs = supplement.Runs.of(recording)
    names = supplement.stored_names(recording)
    # A made-up next observation would be trained on. Without the column, readers drop the timeout rows.
    complete = bool(recording.usable.all())
    with create_file(path) as file:
        for key, array in recording.observations.items():
            member = "" if list(names) == [BARE_KEY] else f"/{names[key]}"
            file.write_rows(f"observations{member}", array, runs.rows)
            if complete:
                file.write_rows(f"next_observations{member}", array, recording.successor)
        file["actions"] = recording.actions
        if recording.rewards is not None:
            file["rewards"] = recording.rewards
        file["terminals"], file["timeouts"] = runs.terminated, runs.truncated
        supplement.write(file, supplement.GROUP, recording, runs, names, finals=not complete)


def _imitation(path: Path, columns: dict[str, Column], options: ReadOptions) -> OpenDataset:
    """`indices` splits the steps into episodes, and `obs` has one more row for each of them."""
    rows = columns["acts"].length
    lengths = np.diff([0, *columns.pop("indices").read().astype(np.int64).reshape(-1), rows])
    stored = {name: columns.pop(name) for name in match("obs", columns)}
    if (lengths < 1).any():
        raise UsageError(
            f"{path}: `indices` leaves episode {(lengths < 1).argmax()} without steps. Repair the file."
        )
    expected = {"rews": rows, "terminal": len(lengths)} | dict.fromkeys(stored, rows + len(lengths))
    for name, column in (columns | stored).items():
        if column.length != expected.get(name, column.length):
            raise UsageError(
                f"{path}: `{name}` has {column.length:,} rows, but {len(lengths):,} episodes with {rows:,} "
                f"steps need {expected[name]:,}. Save the file again."
            )
    episode = np.repeat(np.arange(len(lengths)), lengths)
    last = last_rows(episode)
    terminal = read_flag(columns, "terminal", str(path))[episode] & last
    position = np.arange(rows) + episode
    columns |= {name: column.at(position) for name, column in stored.items()}
    columns |= {"terminal": Column.of(terminal), "timeouts": Column.of(last & ~terminal)}
    after = {name: column.at(position + 1) for name, column in stored.items()}
    return replace(open_steps(path, "npz", columns, options, episode, after), assumed="terminal")
