"""Joining episodes that are stored apart into columns."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from lightning_sac.data.formats.columns import Column
from lightning_sac.data.formats.names import FLAGS, NAMES, observation_names, role_name, usual_actions
from lightning_sac.data.formats.options import ReadOptions
from lightning_sac.data.formats.parsing import check_size, numeric_order
from lightning_sac.data.formats.source import OpenDataset, read_flag, success_columns
from lightning_sac.data.formats.steps import action_names, open_steps
from lightning_sac.errors import UsageError, require

Episodes = dict[int, dict[str, Column]]
"""The columns of each episode, by its number."""
FLAG_NAMES = {name for role in FLAGS for name in NAMES[role]}


@dataclass(frozen=True)
class Episode:
    number: int
    steps: int
    columns: dict[str, Column]
    where: str


@dataclass(frozen=True)
class Joined:
    """`at_step` has a row for each step. A column with a row more an episode is in `after_step` too."""

    episode: np.ndarray
    at_step: dict[str, Column]
    after_step: dict[str, Column]
    faults: dict[int, str]


def open_episodes(
    path: Path,
    format: str,
    episodes: Episodes,
    options: ReadOptions,
    observations: Sequence[str] = NAMES["observations"],
) -> OpenDataset:
    """Observations may have a row more than the actions, and a flag may be one value for a whole episode."""
    examples = {name: column for columns in episodes.values() for name, column in columns.items()}
    require(episodes, f"{path} has no episode with any steps. Record some first.")
    require(examples, f"The episodes in {path} hold no arrays of numbers. Copy the data set again.")
    actions, listed = action_names(path, examples, options), []
    outcomes = {*success_columns(examples), *FLAG_NAMES, options.terminated, options.truncated}
    for number, columns in episodes.items():
        steps = columns[actions[0]].length if actions[0] in columns else 0
        whole = {
            name: _at_end(own, steps) for name, own in columns.items() if name in outcomes and own.length == 1
        }
        if steps or actions[0] not in columns:
            listed.append(Episode(number, steps, columns | whole, str(path)))
    roles = ("next_observations", "rewards", *FLAGS)
    standard = [*actions, *filter(None, (role_name(NAMES[role], examples) for role in roles))]
    surplus = {name.partition(".")[0]: 0 for name in standard}
    for name in observation_names(observations, examples).values():
        longer = [name in e.columns and e.columns[name].length == e.steps + 1 for e in listed]
        surplus[name.partition(".")[0]] = int(2 * sum(longer) > len(longer))
    joined = join(listed, surplus, path)
    columns = joined.at_step | {name: joined.after_step[name] for name in success_columns(joined.after_step)}
    dummy_first = all(has_dummy_first_row(e.columns) for e in listed)
    if dummy_first and "discount" in columns and not role_name(NAMES["terminals"] + NAMES["dones"], columns):
        columns["terminated"] = Column.of(~read_flag(columns, "discount", str(path)))
    source = open_steps(path, format, columns, options, joined.episode, joined.after_step, observations)
    source.bookkeeping |= {"discount"} if dummy_first else set()
    source.unaligned += [name for name in examples if name not in columns]
    return replace(source, faults=joined.faults, after_action=dummy_first)


def has_dummy_first_row(columns: dict[str, Column]) -> bool:
    """Whether row 0 is the reset, with an action and a reward of 0, as ExORL, DrQ-v2 and Dreamer store it."""
    if not ({"action", "reward"} <= columns.keys() and columns.keys() & {"discount", "is_first"}):
        return False
    lengths = {
        columns[name].length for name in ("action", "reward", "observation", "image") if name in columns
    }
    first = np.zeros(1, np.int64)
    return (
        len(lengths) == 1
        and min(lengths) > 0
        and not any(columns[n].read(first).any() for n in ("action", "reward"))
    )


def is_one_episode(path: Path, columns: dict[str, Column]) -> bool:
    """Whether a file on its own is laid out like those in a folder of episodes."""
    actions = usual_actions(columns)
    keys = observation_names(NAMES["observations"], [name for name in columns if columns[name].length > 1])
    if not actions or not keys:
        return False
    steps = columns[actions[0]].length
    if (reward := role_name(NAMES["rewards"], columns)) in columns and columns[reward].shape[:1] > (1,):
        return False  # The axes are [steps, environments].
    aloha = {"action", "observations.qpos"} <= columns.keys()
    longer = all(columns[name].length == steps + 1 for name in keys.values())
    flags = [name for name in columns.keys() & FLAG_NAMES if columns[name].length == steps]
    ends = (read_flag(columns, name, str(path))[1:-1] for name in flags if columns[name].shape in ((), (1,)))
    return (aloha or longer or has_dummy_first_row(columns)) and not any(own.any() for own in ends)


def numbered(names: Collection[str]) -> dict[str, int]:
    """In order. demo_7 is episode 7, and names that give no number of their own are counted."""
    ordered = sorted(names, key=numeric_order)
    found = {
        name: re.search(r"(?:^[a-z]+[-_]?|_)(\d{1,18})(?:_\d+)?(?:\.\w+)?$", name, re.I) for name in ordered
    }
    numbers = {name: int(match[1]) for name, match in found.items() if match}
    return (
        numbers if len(set(numbers.values())) == len(ordered) else {name: i for i, name in enumerate(ordered)}
    )


def _at_end(flag: Column, steps: int) -> Column:
    return Column.concatenate([_zeros(max(steps - 1, 0), flag), flag])


def join(episodes: list[Episode], surplus: dict[str, int], where: Path) -> Joined:
    """`surplus` gives the rows that each standard array or group has beyond an episode's steps.

    An episode that breaks this is a fault. Any other column is kept if it is regular in all episodes.
    """
    episodes = [episode for episode in episodes if episode.steps > 0 or "actions" not in episode.columns]
    steps = [max(episode.steps, 1) for episode in episodes]  # a faulty one needs a row to be asked for
    if not episodes:
        raise UsageError(f"{where} has no episode with any steps. Record some first.")
    check_size(where, sum(steps))
    ordinal = np.repeat(np.arange(len(episodes)), steps)
    joined = Joined(np.array([episode.number for episode in episodes])[ordinal], {}, {}, {})
    position = np.arange(len(ordinal)) + ordinal
    examples: dict[str, tuple[Column, int]] = {}
    for episode in episodes:
        for name, column in episode.columns.items():
            examples.setdefault(name, (column, column.length - episode.steps))
    for name, (example, found) in examples.items():
        standard = name.partition(".")[0] in surplus
        extra = surplus.get(name.partition(".")[0], found)
        faults = {e.number: fault for e in episodes if (fault := _fault(e, name, example.shape, extra))}
        if not standard and (faults or extra not in (0, 1)):
            continue
        joined.faults.update(faults)
        column = Column.concatenate(
            [
                _zeros(rows + extra, example) if episode.number in faults else episode.columns[name]
                for episode, rows in zip(episodes, steps, strict=True)
            ]
        )
        joined.at_step[name] = column.at(position) if extra else column
        if extra:
            joined.after_step[name] = column.at(position + 1)
    if not joined.at_step:
        raise UsageError(f"The episodes in {where} hold no arrays of numbers. Copy the data set again.")
    return joined


def _fault(episode: Episode, name: str, shape: tuple[int, ...], extra: int) -> str | None:
    column = episode.columns.get(name)
    if column is None:
        cause = "is missing"
    elif column.length != episode.steps + extra or episode.steps < 1:
        cause = f"has {column.length:,} rows, but {episode.steps:,} steps need {episode.steps + extra:,}"
    elif column.shape != shape:
        cause = f"has rows of shape {column.shape}, and of shape {shape} in an earlier episode"
    else:
        return None
    return f"{episode.where}, episode {episode.number}: `{name}` {cause}."


def _zeros(length: int, like: Column) -> Column:
    return Column.of(np.broadcast_to(np.zeros((), like.dtype), (length, *like.shape)))


def count_steps(columns: dict[str, Column]) -> int:
    """An episode has as many steps as actions."""
    counts = [column.length for name, column in columns.items() if name.partition(".")[0] == "actions"]
    return counts[0] if counts else 0
