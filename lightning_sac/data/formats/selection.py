"""Which columns of an open data set become the observation, the action, the reward and the extras."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from math import prod
from typing import Any

from lightning_sac.core.spec import ACTION_KEY, BARE_KEY
from lightning_sac.data.formats.columns import Column
from lightning_sac.data.formats.names import find_named, match
from lightning_sac.data.formats.options import ReadOptions, as_list, names_function, option
from lightning_sac.data.formats.parsing import listing
from lightning_sac.data.formats.source import OpenDataset
from lightning_sac.errors import UsageError, require

INFO_GROUPS = ("infos.", "infos/", "info.", "next.", "complementary_info.")
"""Where formats keep an environment's `info`. An extra's name may leave that out."""


@dataclass(frozen=True)
class Selection:
    """Names of columns. Several for one key, or for the action, are joined into one vector."""

    keys: dict[str, list[str]]
    action: list[str]
    reward: str | None
    extras: dict[str, str]

    @staticmethod
    def of(source: OpenDataset, options: ReadOptions) -> "Selection":
        columns, where = source.observations | source.columns, source.metadata.source
        wanted = as_list(options.action or source.action)
        action = [name for own in wanted for name in find_named(own, columns, where, "action")]
        if callable(options.reward) or (
            names_function(options.reward) and options.reward not in source.columns
        ):
            reward = None
        elif options.reward is None:
            reward = source.reward if source.reward in source.columns else None
        else:
            reward = find_named(options.reward, columns, where, "reward", one=True)[0]
        extras = {name: _extra(source, name) for name in options.extras or ()}
        return Selection(_keys(source, options), action, reward, extras)

    def joined(self) -> dict[str, list[str]]:
        return {key: names for key, names in (self.keys | {"action": self.action}).items() if len(names) > 1}

    def names(self, source: OpenDataset) -> dict[str, list[str]]:
        """`Metadata.names`. A sole array, or a column that the format prescribes, names nothing."""
        columns, declared = _observable(source), source.metadata.names
        usual = [list(source.observations), as_list(source.action)]

        def of_values(name: str) -> list[str]:
            size = prod(columns[name].shape)
            return declared.get(name) or ([name] if size == 1 else [f"{name}[{i}]" for i in range(size)])

        return {
            key: [value for name in parts for value in of_values(name)]
            for key, parts in (self.keys | {ACTION_KEY: self.action}).items()
            if len(parts) > 1 or parts[0] in declared or (source.tabular and parts not in usual)
        } | {key: declared[key] for key in declared.keys() & {ACTION_KEY} if self.action in usual}

    def left_out(self, source: OpenDataset) -> list[str]:
        observed = [name for names in self.keys.values() for name in names]
        used = {*observed, *self.action, self.reward, *self.extras.values(), *source.bookkeeping}
        used |= {key for key, name in source.stored_names.items() if name in used}
        used |= {name for key, name in source.stored_names.items() if key in used}
        stored = [name for name in source.columns if name not in source.stored_names.values()]
        return [
            name
            for name in dict.fromkeys([*source.observations, *stored, *source.unaligned])
            if name not in used
        ]

    def observed(self, source: OpenDataset) -> OpenDataset:
        """The source with the chosen keys among its observations."""
        available, after = _observable(source), dict(source.next_observations)
        after |= {name: after[key] for key, name in source.stored_names.items() if key in after}

        def vector(key: str, columns: dict[str, Column]) -> Column:
            parts = [columns[name] for name in self.keys[key]]
            as_stored = len(parts) == 1 and (parts[0].shape or not source.tabular)
            return parts[0] if as_stored else Column.side_by_side(parts)

        compared = {key: own for key, own in source.next_observations.items() if key not in self.keys}
        complete = [key for key, names in self.keys.items() if after.keys() >= {*names}]
        return replace(
            source,
            observations={key: available[key] for key in compared}
            | {key: vector(key, available) for key in self.keys},
            next_observations=compared | {key: vector(key, after) for key in complete},
        )


def without_unknown_columns(options: ReadOptions, source: OpenDataset) -> ReadOptions:
    """For options that describe the tables of a fleet, and a data set that names its own columns."""
    keys = options.keys.values() if isinstance(options.keys, Mapping) else [options.keys]
    wanted = {"keys": [name for names in keys for name in as_list(names)], "action": as_list(options.action)}
    if isinstance(options.reward, str) and not names_function(options.reward):
        wanted["reward"] = [options.reward]
    known = _observable(source)
    unknown: dict[str, Any] = {
        role: None for role, names in wanted.items() if not any(match(name, known) for name in names)
    }
    return replace(options, **unknown)


def _observable(source: OpenDataset) -> dict[str, Column]:
    renamed = {name: source.observations[key] for key, name in source.stored_names.items()}
    return source.columns | source.as_observations | renamed | source.observations


def _keys(source: OpenDataset, options: ReadOptions) -> dict[str, list[str]]:
    available = _observable(source)
    remedy = f"Choose among {listing(available)} with {option('keys')}."

    def find(wanted: Collection[str]) -> list[str]:
        for key in wanted:
            if not match(key, available):
                reason = source.missing.get(key, "there is no such column of numbers")
                raise UsageError(
                    f"{source.metadata.source}: `{key}` cannot be read, because {reason}. {remedy}"
                )
        found = list(dict.fromkeys(name for key in wanted for name in match(key, available)))
        twice = {source.stored_names.get(name) for name in found}
        return [name for name in found if name not in twice]

    if isinstance(options.keys, Mapping):
        return {key: find(as_list(wanted)) for key, wanted in options.keys.items()}
    if options.keys is None:
        find(source.missing)
        require(
            source.observations,
            f"{source.metadata.source} has no column that is named as an observation. {remedy}",
        )
    names = list(source.observations) if options.keys is None else find(options.keys)
    vector = [name for name in names if source.tabular and len(available[name].shape) < 2]
    return ({BARE_KEY: vector} if vector else {}) | {name: [name] for name in names if name not in vector}


def _extra(source: OpenDataset, name: str) -> str:
    spellings = (prefix + name for prefix in ("", *INFO_GROUPS))
    name = next((own for own in spellings if own in source.columns), name)
    return find_named(name, source.observations | source.columns, source.metadata.source, "extras", one=True)[
        0
    ]
