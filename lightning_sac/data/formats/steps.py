"""From columns with one row for each step to an open data set. Their names tell their roles."""

from collections.abc import Sequence
from math import prod
from pathlib import Path

import numpy as np

from lightning_sac.data.episodes import Metadata, last_rows
from lightning_sac.data.formats.columns import Column
from lightning_sac.data.formats.names import (
    FLAGS,
    GYMNASIUM_TERMINALS,
    NAMES,
    ZERO_AT_TERMINALS,
    find_named,
    match,
    observation_names,
    role_name,
    usual_actions,
)
from lightning_sac.data.formats.options import ReadOptions, as_list, option
from lightning_sac.data.formats.parsing import listing
from lightning_sac.data.formats.source import (
    Link,
    OpenDataset,
    differs_from_next_row,
    first_rows,
    links_at_ends,
    read_flag,
    success_columns,
)
from lightning_sac.errors import require


def action_names(path: str | Path, columns: dict[str, Column], options: ReadOptions) -> list[str]:
    """The usual action columns, or else those that the user names."""
    names = usual_actions(columns) or [
        name for own in as_list(options.action) for name in match(own, columns)
    ]
    require(
        names,
        f"{path} has no array of actions. Its arrays are: {listing(columns)}. "
        f"Name it with {option('action')}.",
    )
    return names


def open_steps(
    path: str | Path,
    format: str,
    columns: dict[str, Column],
    options: ReadOptions,
    episode: np.ndarray | None = None,
    after_step: dict[str, Column] | None = None,
    observations: Sequence[str] = NAMES["observations"],
    breaks: np.ndarray | None = None,
) -> OpenDataset:
    """Without each row's `episode`, the flags split the rows, as do `breaks`, where the log breaks off.

    If both are given, no transition crosses a break or a flag within an episode.
    `after_step` has the columns whose value after each step is known too. `observations` are the names that
    the observations may go by.
    """
    columns, after_step = dict(columns), after_step or {}
    action = action_names(path, columns, options)
    rows = columns[action[0]].length
    # Arrays such as obs_mean are no observations.
    named = [name for name, own in columns.items() if own.length == rows or not _has_prefix(name)]
    next_keys = observation_names(NAMES["next_observations"], named) if observations else {}
    keys = observation_names(observations, [name for name in named if name not in next_keys.values()])
    flags = {role: _flag_name(path, role, columns, options) for role in FLAGS}
    reward = role_name(NAMES["rewards"], columns) or NAMES["rewards"][0]
    for name in filter(
        columns.__contains__, [*action, *keys.values(), *next_keys.values(), reward, *flags.values()]
    ):
        require(
            columns[name].length == rows,
            f"{path}: `{name}` has {columns[name].length:,} rows and `{action[0]}` has {rows:,}. "
            "Save the file again with one row for each step in every array.",
        )
    before = {key: columns[name] if _has_prefix(name) else columns.pop(name) for key, name in keys.items()}
    after = {key: columns.pop(name) for key, name in next_keys.items()}
    for key, column in after.items():
        require(
            key in before and column.shape == before[key].shape,
            f"{path}: the next observations do not match the observations at `{key}`. Repair the file.",
        )
    finals = {key: after_step[name] for key, name in keys.items() if name in after_step}
    finals |= {name: column for name, column in after_step.items() if name in columns and name not in keys}
    known = finals | after
    unaligned = [name for name, column in columns.items() if column.length != rows]
    columns = {name: column for name, column in columns.items() if column.length == rows}

    terminals, timeouts, dones, ends, starts = (read_flag(columns, flags[role], str(path)) for role in FLAGS)
    has = {role for role in FLAGS if flags[role] in columns}
    ends |= np.roll(starts, -1)
    terminated, stops = terminals if "terminals" in has else dones, terminals | timeouts | dones | ends
    unmarked, cuts = False, np.zeros(rows, bool)
    if episode is None:
        breaks = np.zeros(rows, bool) if breaks is None else breaks.copy()
        if options.time_limit:
            timeouts |= _time_outs(stops | breaks, terminals, options.time_limit)
        elif has <= {"terminals", "dones"} and known and rows:
            breaks[:-1] |= differs_from_next_row(columns | before, known, np.arange(rows - 1))
        else:  # A table without any flag is the log of a process that is never reset.
            unmarked = has == {"terminals"} or (not has and format != "table")
        episode = number_episodes(stops | timeouts | ends | breaks)
        done = stops | ends if has or not breaks.any() else last_rows(episode)
    else:
        done, cuts = last_rows(episode), cuts if breaks is None else breaks | stops
        if options.time_limit:
            timeouts |= _time_outs(done, terminals, options.time_limit) & done
        if not has & {"terminals", "dones"} and (success := success_columns(columns)):
            terminated = done & read_flag(columns, success[0], str(path))
    flag = None if options.time_limit else next((flags[r] for r in ("terminals", "dones") if r in has), None)
    declared = "timeouts" in has or options.terminated or str(flag).lower() in GYMNASIUM_TERMINALS
    link = links_at_ends(episode, Link.STORED if finals else Link.UNKNOWN)
    link[cuts & ~last_rows(episode)] = Link.UNKNOWN
    return OpenDataset(
        Metadata(format=format, source=str(path)),
        files=[Path(path)],
        observations=before,
        next_observations=known,
        columns=columns,
        action=action,
        reward=reward,
        episode=episode,
        link=np.full(rows, Link.STORED, np.int8) if after else link,
        terminated=terminated & ~timeouts,
        truncated=timeouts,
        done=done,
        assumed=None if declared else flag,
        doubted=flag if declared and not options.terminated else None,
        unmarked=unmarked,
        stored_names={key: name for key, name in keys.items() if name not in before},
        bookkeeping={flags[role] for role in has},
        unaligned=unaligned,
    )


def number_episodes(last: np.ndarray) -> np.ndarray:
    return np.cumsum(last) - last


def _has_prefix(name: str) -> bool:
    """Whether an observation's name is like obs_joints, and not a usual name or a member of such a group."""
    return not role_name([*NAMES["observations"], *NAMES["next_observations"], "env_states"], [name])


def _flag_name(path: str | Path, role: str, columns: dict[str, Column], options: ReadOptions) -> str:
    """One that is not among the columns if there is no such flag."""
    setting = {"terminals": "terminated", "timeouts": "truncated"}.get(role, "")
    if (wanted := getattr(options, setting, None)) is None:
        # `masks` may also be those of actions or of images.
        names = [
            name for name, own in columns.items() if name not in ZERO_AT_TERMINALS or prod(own.shape) == 1
        ]
        return role_name(NAMES[role], names) or NAMES[role][0]
    return find_named(wanted, columns, path, setting, one=True)[0]


def _time_outs(stops: np.ndarray, terminals: np.ndarray, limit: int) -> np.ndarray:
    """The rows that reach the limit. If each of them is marked as terminal, the mark covers timeouts too."""
    reached = (np.arange(len(stops)) - first_rows(stops) + 1) % limit == 0
    return reached if terminals[reached].all() else reached & ~terminals
