"""From a source and the user's options to a recording. The rules here hold for every format."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace

import numpy as np

from lightning_sac.data.episodes import NO_SUCCESSOR, EpisodeTable, last_rows
from lightning_sac.data.formats.checks import SKIP_REMEDY, check_finite, checked_rows
from lightning_sac.data.formats.columns import Column
from lightning_sac.data.formats.ends import end_flags, settled, without_reset_steps
from lightning_sac.data.formats.observations import load_observations
from lightning_sac.data.formats.options import (
    ReadOptions,
    RewardFunction,
    as_list,
    import_reward,
    option,
)
from lightning_sac.data.formats.parsing import listing
from lightning_sac.data.formats.selection import Selection
from lightning_sac.data.formats.source import Link, OpenDataset, links_at_ends, read_scalars
from lightning_sac.errors import UsageError


def assemble(source: OpenDataset, options: ReadOptions, keep: bool) -> EpisodeTable:
    chosen, columns = Selection.of(source, options), source.observations | source.columns
    metadata = replace(
        source.metadata,
        columns=list(columns),
        stored_rows=source.metadata.stored_rows or len(source.episode),
        joined=chosen.joined(),
        names=chosen.names(source),
        left_out=chosen.left_out(source),
    )
    if chosen.action != as_list(source.action):
        metadata = replace(
            metadata, action_low=None, action_high=None, discrete_actions=None, action_parts=[]
        )
    source = chosen.observed(source)
    if options.observation_after_action or source.after_action:
        source = _shifted(source)
    with suppress(UsageError):  # A bad value is reported if its row is wanted.
        source = without_reset_steps(source)
    rows = _chosen_rows(source, options)
    index = rows if source.index is None else source.index[rows]
    terminated, truncated = (flag[rows] for flag in end_flags(source, options))
    parts = [columns[name] for name in chosen.action]
    actions = (parts[0] if len(parts) == 1 else Column.side_by_side(parts)).read(rows)
    # The cheap columns are checked first, so that a mistake does not wait for the images.
    recording = EpisodeTable(
        observations={},
        actions=actions[:, None] if actions.ndim == 1 else actions,
        rewards=_rewards(source, columns, chosen.reward, rows, options),
        terminated=terminated,
        truncated=truncated,
        successor=np.broadcast_to(NO_SUCCESSOR, len(rows)),
        episode=source.episode[rows],
        index=index,
        task=None if source.task is None else source.task[rows],
        metadata=metadata,
        extras={name: _extra(source, name, columns[own], rows) for name, own in chosen.extras.items()},
    )
    recording = checked_rows(recording, options.out_of_bounds)
    observations, link = load_observations(source, chosen.keys, rows, index, options, keep)
    recording = replace(recording, observations=observations, successor=_successors(link, terminated))
    return settled(recording, source, rows, options)


def _successors(link: np.ndarray, terminated: np.ndarray) -> np.ndarray:
    successor, ends = np.arange(1, len(link) + 1), np.flatnonzero(link != Link.NEXT_ROW)
    successor[ends] = np.where(terminated[ends], ends, NO_SUCCESSOR)
    stored = link == Link.STORED
    successor[stored] = len(link) + np.arange(stored.sum())
    return successor


def _shifted(source: OpenDataset) -> OpenDataset:
    """Pair each action with the row before it. An episode's first action has no observation, and goes."""
    before = np.maximum(np.arange(len(source.episode)) - 1, 0)
    return replace(
        source,
        observations={key: column.at(before) for key, column in source.observations.items()},
        next_observations=source.observations,
        link=links_at_ends(source.episode, Link.STORED),
        present=~np.roll(last_rows(source.episode), 1),
    )


def _chosen_rows(source: OpenDataset, options: ReadOptions) -> np.ndarray:
    name, wanted = source.metadata.source, options.episodes
    stored = source.episode[last_rows(source.episode)]
    if isinstance(wanted, str):
        if wanted not in source.splits:
            raise UsageError(
                f"{name} has no split `{wanted}`. Its splits are: {listing(source.splits)}. "
                f"Set {option('episodes')} to one of those or to a list of numbers."
            )
        wanted = source.splits[wanted]
    elif wanted is not None and len(stored) and (absent := sorted(set(wanted) - set(stored.tolist()))):
        raise UsageError(
            f"{name} has no episode {listing(absent, 10)}. Its {len(stored):,} episodes are numbered from "
            f"{stored.min()} to {stored.max()}. Correct {option('episodes')}."
        )
    chosen = set([*stored.tolist(), *source.faults] if wanted is None else wanted) - set(
        options.skip_episodes or ()
    )
    for episode, fault in source.faults.items():
        if episode in chosen:
            raise UsageError(f"{fault} {SKIP_REMEDY}")
    everything = wanted is None and not options.skip_episodes
    keep = np.ones(len(source.episode), bool) if everything else np.isin(source.episode, list(chosen))
    rows = np.flatnonzero(keep if source.present is None else keep & source.present)
    if not len(rows):
        cause = f"Check {option('episodes')}." if len(stored) else "Record some first."
        raise UsageError(f"{name} has no steps to read. {cause}")
    return rows


def _extra(source: OpenDataset, name: str, column: Column, rows: np.ndarray) -> np.ndarray:
    values = column.read(rows)
    check_finite([values], name, source.metadata.source, source.episode[rows], rows)
    return values if values.dtype.kind == "f" else values.astype(np.float32)


def _rewards(
    source: OpenDataset, columns: dict[str, Column], name: str | None, rows: np.ndarray, options: ReadOptions
) -> np.ndarray | None:
    if callable(options.reward):
        return _computed_rewards(source, columns, rows, options.reward)
    if name is None and options.reward is not None:
        return _computed_rewards(source, columns, rows, import_reward(options.reward))
    if name is None:
        return None
    rewards = read_scalars(columns, name, source.metadata.source, rows)
    return rewards if rewards.dtype.kind == "f" else rewards.astype(np.float32)


def _computed_rewards(
    source: OpenDataset, columns: dict[str, Column], rows: np.ndarray, function: RewardFunction
) -> np.ndarray:
    loaded: dict[str, np.ndarray] = {}
    rewards = []
    for own in np.split(rows, np.flatnonzero(np.diff(source.episode[rows])) + 1):
        values = np.asarray(function(_Episode(columns, loaded, own)))
        if values.shape not in ((len(own),), (len(own), 1)) or values.dtype.kind not in "biuf":
            raise UsageError(
                f"{source.metadata.source}, episode {source.episode[own[0]]}: the function in "
                f"{option('reward')} returned {values.dtype} of shape {values.shape}. Return one number for "
                f"each of the {len(own)} rows."
            )
        rewards.append(values.reshape(-1).astype(np.float32))
    return np.concatenate(rewards)


class _Episode(Mapping[str, np.ndarray]):
    """One episode's columns, for a reward function. Only those that it looks at are read."""

    SMALL_ROW_BYTES = 1024

    def __init__(self, columns: dict[str, Column], loaded: dict[str, np.ndarray], rows: np.ndarray) -> None:
        self._columns, self._loaded, self._rows = columns, loaded, rows

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self._columns:
            raise KeyError(f"{name} is not among the columns {listing(self._columns)}")
        column = self._columns[name]
        if column.row_bytes > self.SMALL_ROW_BYTES:
            return column.read(self._rows)
        if name not in self._loaded:  # one pass over the files serves all episodes
            self._loaded[name] = column.read()
        return self._loaded[name][self._rows]

    def __iter__(self) -> Iterator[str]:
        return iter(self._columns)

    def __len__(self) -> int:
        return len(self._columns)
