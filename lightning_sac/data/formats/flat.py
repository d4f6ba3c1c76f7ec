"""Flat HDF5 and NPZ files, whose episodes lie end to end: D4RL, d3rlpy, Stable Baselines and imitation."""

import warnings
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np

from lightning_sac.core.spec import BARE_KEY
from lightning_sac.data.episodes import EpisodeTable, Metadata, last_rows
from lightning_sac.data.formats import hdf5, npz, supplement
from lightning_sac.data.formats.columns import Column
from lightning_sac.data.formats.hdf5_output import create_file
from lightning_sac.data.formats.options import ReadOptions, option
from lightning_sac.data.formats.parsing import listing
from lightning_sac.data.formats.source import (
    Link,
    OpenDataset,
    differs_from_next_row,
    first_rows,
    links_at_ends,
    read_flag,
)
from lightning_sac.errors import UsageError

# The names that each role goes by. The first is D4RL's, and the one that we write.
NAMES = {
    "observations": ("observations", "obs", "observation", "states"),
    "next_observations": ("next_observations", "next_obs", "next_observation", "next_states"),
    "actions": ("actions", "acts", "action"),
    "rewards": ("rewards", "rews", "reward"),
    "terminals": ("terminals", "terminations", "terminated"),
    "timeouts": ("timeouts", "truncations", "truncated"),
    "dones": ("dones", "done"),
    "ends": ("episode_terminals",),
    "starts": ("episode_starts",),
}


def open_hdf5(path: Path, options: ReadOptions, stack: ExitStack) -> OpenDataset:
    file = hdf5.open_file(path, stack)
    columns = hdf5.find_columns(file, path)
    ours = bool(hdf5.take_group(columns, supplement.GROUP))
    source = open_columns(path, "hdf5", columns, options)
    if isinstance(flag := file.get("discrete_action"), h5py.Dataset) and not flag.shape:  # d3rlpy 1
        source = replace(source, metadata=replace(source.metadata, discrete_actions=[0] if flag[()] else []))
    if not ours:
        return source
    # Here both flags on one row mean both, as they do in Gymnasium.
    source = replace(source, terminated=read_flag(source.columns, "terminals", str(path)))
    source = supplement.apply(source, file[supplement.GROUP], path)
    return replace(source, episode=_numbered(last_rows(source.episode)))


def open_npz(path: Path, options: ReadOptions, stack: ExitStack) -> OpenDataset:
    columns, pickled = npz.find_columns(path, stack)
    for name in pickled:
        if any(name in names for names in NAMES.values()):
            raise UsageError(
                f"{path}: `{name}` is a pickled array, which could run code and is never loaded. "
                "Save it again as a plain array of numbers."
            )
    if {"acts", "indices"} <= columns.keys():
        return _imitation(path, columns)
    return open_columns(path, "npz", columns, options)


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


def open_columns(path: Path, format: str, columns: dict[str, Column], options: ReadOptions) -> OpenDataset:
    """Arrays whose roles are known by their `NAMES`."""
    names = {role: _first(choices, columns) for role, choices in NAMES.items()}
    action = options.action if options.action in columns else names["actions"]
    if action not in columns:
        raise UsageError(
            f"{path} has no array of actions. Its arrays are: {listing(columns)}. Name it with "
            f"{option('action')}."
        )
    rows = columns[action].length
    for name, column in columns.items():
        if name.partition(".")[0] in names.values() and column.length != rows:
            raise UsageError(
                f"{path}: `{name}` has {column.length:,} rows and `{action}` has {rows:,}. "
                "Save the file again with one row for each step in every array."
            )
    observations = hdf5.take_group(columns, names["observations"])
    next_observations = hdf5.take_group(columns, names["next_observations"])
    for key, column in next_observations.items():
        if key not in observations or column.shape != observations[key].shape:
            raise UsageError(
                f"{path}: the next observations do not match the observations at `{key}`. Repair the file."
            )
    columns = {name: column for name, column in columns.items() if column.length == rows}

    terminals, timeouts, dones, ends, starts = (
        read_flag(columns, names[role], str(path))
        for role in ("terminals", "timeouts", "dones", "ends", "starts")
    )
    ends |= np.roll(starts, -1)
    guess = names["terminals"] not in columns
    last = terminals | timeouts | dones | ends
    unmarked = not any(names[role] in columns for role in ("timeouts", "ends", "starts", "dones"))
    if options.time_limit:
        timeouts |= _limit_reached(last, options.time_limit) & ~terminals
    elif unmarked and next_observations and rows:
        ends[:-1] |= differs_from_next_row(observations, next_observations, np.arange(rows - 1))
    elif unmarked:
        warnings.warn(
            f"{path} marks no timeouts, so an episode that met a time limit runs on into the next one. "
            f"If the environment has a limit, give it with {option('time_limit')}.",
            stacklevel=2,
        )
    episode = _numbered(last | timeouts | ends)
    return OpenDataset(
        Metadata(format=format, source=str(path)),
        files=[path],
        observations=observations,
        next_observations=next_observations,
        columns=columns,
        action=action,
        reward=names["rewards"],
        episode=episode,
        link=np.full(rows, Link.STORED, np.int8)
        if next_observations
        else links_at_ends(episode, Link.UNKNOWN),
        terminated=(dones if guess else terminals) & ~timeouts,
        truncated=timeouts,
        done=last | ends,
        assumed=names["dones"] if guess and names["timeouts"] not in columns else None,
    )


def _imitation(path: Path, columns: dict[str, Column]) -> OpenDataset:
    """`indices` splits the steps into episodes, and `obs` has one more row for each of them."""
    rows = columns["acts"].length
    lengths = np.diff([0, *columns.pop("indices").read().astype(np.int64).reshape(-1), rows])
    stored = hdf5.take_group(columns, "obs")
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
    columns.pop("terminal", None)
    position = np.arange(rows) + episode
    return OpenDataset(
        Metadata(format="npz", source=str(path)),
        files=[path],
        observations={key: column.at(position) for key, column in stored.items()},
        next_observations={key: column.at(position + 1) for key, column in stored.items()},
        columns={name: column for name, column in columns.items() if column.length == rows},
        action="acts",
        reward="rews",
        episode=episode,
        link=links_at_ends(episode, Link.STORED),
        terminated=terminal,
        truncated=last & ~terminal,
        assumed="terminal",
    )


def _first(choices: tuple[str, ...], names: Iterable[str]) -> str:
    present = {name.partition(".")[0] for name in names}
    return next((choice for choice in choices if choice in present), choices[0])


def _numbered(last: np.ndarray) -> np.ndarray:
    return np.cumsum(last) - last


def _limit_reached(last: np.ndarray, limit: int) -> np.ndarray:
    return (np.arange(len(last)) - first_rows(last) + 1) % limit == 0
