"""Checking that the data sets of a fleet fit together, and making one table of them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from lightning_sac.core.spec import BARE_KEY, is_image, places_of, short_key
from lightning_sac.data.clients.splits import Client
from lightning_sac.data.episodes import NO_SUCCESSOR, EpisodeTable, Metadata, last_rows
from lightning_sac.data.formats import ReadOptions, cache
from lightning_sac.data.formats.columns import gather, in_blocks
from lightning_sac.data.formats.options import option
from lightning_sac.data.formats.parsing import listing
from lightning_sac.data.naming import in_order_of
from lightning_sac.errors import UsageError, require

Shape = tuple[int, ...]
OWN_OPTIONS = "A client can have read options of its own: dataset={NAME: {'path': PATH, 'keys': [...]}}."


@dataclass(frozen=True)
class Outline:
    """A data set without its rows. `frames` has the dtype of each key that is an image."""

    metadata: Metadata
    rows: int
    observations: dict[str, Shape]
    frames: dict[str, str]
    action: Shape
    rewarded: bool
    extras: dict[str, Shape]

    @staticmethod
    def of(table: EpisodeTable) -> "Outline":
        arrays = table.observations
        return Outline(
            table.metadata,
            table.stored_rows,
            {key: array.shape[1:] for key, array in arrays.items()},
            {
                k: "uint8" if a.dtype == np.uint8 else "floats"
                for k, a in arrays.items()
                if is_image(a.shape[1:], a.dtype)
            },
            table.actions.shape[1:],
            table.rewards is not None,
            {name: array.shape[1:] for name, array in table.extras.items()},
        )

    def renamed(self, keys: list[str]) -> dict[str, str]:
        """Our key for each of another data set's. LeRobot's prefixes and a sole key's name do not count."""
        if len(keys) == len(self.observations) == 1 and BARE_KEY in (*keys, *self.observations):
            return {keys[0]: next(iter(self.observations))}
        ours = {short_key(key): key for key in self.observations}
        return {key: key if key in self.observations else ours.get(short_key(key), key) for key in keys}


def require_same_order(columns: dict[str, dict[str, list[str]]]) -> None:
    """`columns` has each client's `Metadata.joined`. A pattern takes columns in the order of each file."""
    seen: dict[tuple[str, frozenset[str]], tuple[str, list[str]]] = {}
    for client, keys in columns.items():
        for key, names in keys.items():
            plain = [name.casefold() for name in names]
            other, theirs = seen.setdefault((key, frozenset(plain)), (client, plain))
            require(
                plain == theirs,
                f"The clients differ in the order of the columns in `{key}`: {other} has {theirs}, and "
                f"{client} has {plain}. Name each column, in place of a pattern.",
            )


def agree(
    outlines: dict[Client, Outline], name: str, free_bounds: bool = False, own_columns: bool = False
) -> Metadata:
    """The metadata of all together. It raises if two clients differ in a way that one policy cannot serve.

    With `own_columns`, the user has chosen each client's, so those with other names match by their places.
    """
    first = next(iter(outlines.values()))

    def common(what: str, value: Callable[[Outline], Any], remedy: str) -> Any:
        """The value on which all agree that have one."""
        stated = [
            (client, own) for client, outline in outlines.items() if (own := value(outline)) is not None
        ]
        for client, own in stated:
            if own != stated[0][1]:
                sides = (
                    f"{c} ({outlines[c].metadata.source}) has {v}" for c, v in (stated[0], (client, own))
                )
                raise UsageError(f"The clients differ in {what}: {', and '.join(sides)}. {remedy}")
        return stated[0][1] if stated else None

    def keyed(outline: Outline, values: dict[str, Any]) -> dict[str, Any]:
        names = first.renamed(list(outline.observations))
        return dict(sorted((names[key], value) for key, value in values.items()))

    choose = f"Choose the same columns with {option('keys')}. {OWN_OPTIONS}"
    common("their observation keys", lambda own: list(keyed(own, own.observations)), choose)
    for key in first.observations:
        remedy = f"Set {option('image_size')}." if key in first.frames else choose
        common(f"the shape of `{key}`", lambda own: _sides(keyed(own, own.observations)[key]), remedy)  # noqa: B023
    common("the type of their images", lambda own: keyed(own, own.frames), "Store them alike.")
    common(
        "the shape of an action",
        lambda own: _sides(own.action),
        f"Choose it with {option('action')}. {OWN_OPTIONS}",
    )
    common(
        "their rewards",
        lambda own: "rewards" if own.rewarded else "none",
        f"Name them with {option('reward')}. {OWN_OPTIONS}",
    )
    common(
        "their extras",
        lambda own: {name: _sides(shape) for name, shape in own.extras.items()},
        "Store them alike.",
    )
    names = {}
    for key in dict.fromkeys(key for own in outlines.values() for key in own.metadata.names):
        named = {c: own.metadata.names[key] for c, own in outlines.items() if key in own.metadata.names}
        one, ours = next(iter(named.items()))
        if (other := next((c for c in named if not places_of(ours, named[c])), None)) is None:
            names[key] = ours
        elif not own_columns:
            raise UsageError(
                f"The clients differ in their columns: {one} has {ours}, and {other} has {named[other]}. "
                f"Rename them. {OWN_OPTIONS}"
            )
    declared = {
        field: common(what, lambda own: getattr(own.metadata, field) or None, "Train on them apart.")  # noqa: B023
        for field, what in (
            ("discrete_actions", "their discrete actions"),
            ("action_parts", "the parts of an action"),
        )
    }
    remedy = f"To ignore the declared bounds, set {option('out_of_bounds')} to keep."
    low, high = (None if free_bounds else common("their action bounds", _bounds, remedy)) or (None, None)

    described = [own.metadata for own in outlines.values()]
    rates, tasks = {own.fps for own in described if own.fps}, {own.env_id for own in described} - {None}
    require(
        not rates or max(rates) < 1.05 * min(rates),
        f"{name} has {listing(sorted(rates))} steps a second, so one action would mean different things. "
        "Train on each rate apart, or record at one rate.",
    )
    edges = list(accumulate((own.rows for own in outlines.values()), initial=0))

    def merged(field: str) -> list[str]:
        return list(dict.fromkeys(item for own in described for item in getattr(own, field)))

    continuous = declared["discrete_actions"] is None and any(own.discrete_actions == [] for own in described)
    return Metadata(
        format=", ".join(dict.fromkeys(own.format for own in described)),
        source=name,
        action_low=low,
        action_high=high,
        fps=rates.pop() if len(rates) == 1 else None,
        env_id=tasks.pop() if len(tasks) == 1 else None,
        tasks=merged("tasks"),
        columns=merged("columns"),
        stored_rows=edges[-1],
        discrete_actions=[] if continuous else declared["discrete_actions"],
        action_parts=declared["action_parts"] or [],
        joined=first.metadata.joined,
        names=names,
        mixed_flag=all(own.mixed_flag for own in described),
        left_out=merged("left_out"),
        clients=dict(zip(outlines, pairwise(edges), strict=True)),
    )


def join(
    parts: dict[Client, EpisodeTable],
    like: Outline,
    metadata: Metadata,
    origin: tuple[list[Path], list[ReadOptions]] | None = None,
    keep: bool = True,
) -> EpisodeTable:
    """Rows are numbered as `metadata.clients` says, and episodes from 0. `parts` is emptied on the way.

    With the files and options of their `origin`, the observations go to the cache and not into memory.
    """
    starts = [metadata.clients[client][0] for client in parts]
    tables = [in_order_of(parts.pop(client), metadata.names) for client in list(parts)]
    rows = np.cumsum([0, *(table.num_rows for table in tables)])
    finals = np.cumsum([0, *(len(next(iter(t.observations.values()))) - t.num_rows for t in tables)])

    def stacked(arrays: Any, shape: Shape = ()) -> np.ndarray:
        return np.concatenate([array.reshape(len(array), *shape) for array in arrays])

    def successor(number: int) -> np.ndarray:
        own, size = tables[number].successor, tables[number].num_rows
        shift = np.where(own < size, rows[number], rows[-1] + finals[number] - size)
        return np.where(own == NO_SUCCESSOR, own, own + shift)

    last = stacked(last_rows(table.episode) for table in tables)
    joined = EpisodeTable(
        observations={},
        actions=stacked((table.actions for table in tables), like.action),
        rewards=stacked(table.rewards for table in tables) if like.rewarded else None,
        terminated=stacked(table.terminated for table in tables),
        truncated=stacked(table.truncated for table in tables),
        successor=stacked(map(successor, range(len(tables)))),
        episode=np.cumsum(last) - last,
        index=stacked(table.index + start for table, start in zip(tables, starts, strict=True)),
        task=_tasks(tables, metadata.tasks),
        metadata=metadata,
        extras={
            name: stacked((t.extras[name] for t in tables), shape) for name, shape in like.extras.items()
        },
    )
    arrays: dict[str, list[np.ndarray]] = {key: [] for key in like.observations}
    for table in tables:
        for own, key in like.renamed(list(table.observations)).items():
            arrays[key].append(table.observations[own])
    del table, tables[:]

    def layout(key: str) -> tuple[Iterator[np.ndarray], Shape, np.dtype]:
        shape, dtype = like.observations[key], np.result_type(*{array.dtype for array in arrays[key]})
        return (
            _rows_then_finals(arrays[key], np.diff(rows), shape),
            (int(rows[-1] + finals[-1]), *shape),
            dtype,
        )

    if not keep:
        return replace(
            joined,
            observations={
                key: np.broadcast_to(np.zeros((), layout(key)[2]), layout(key)[1]) for key in arrays
            },
        )
    if origin is None:
        return replace(joined, observations={key: gather(*layout(key)) for key in arrays})

    def build(folder: Path) -> None:
        for number, key in enumerate(arrays):
            cache.save_array(folder / f"{number}.npy", *layout(key))

    files, options = origin
    nbytes = sum(array.nbytes for own in arrays.values() for array in own)
    identity = [
        *(file.resolve() for file in files),
        *(replace(own, reward=None) for own in options),
        list(arrays),
    ]
    mapped = cache.cached(identity, files, nbytes, options[0], build)
    return replace(joined, observations={key: mapped[str(number)] for number, key in enumerate(arrays)})


def _rows_then_finals(arrays: list[np.ndarray], rows: np.ndarray, shape: Shape) -> Iterator[np.ndarray]:
    """Each array is let go once it has been passed on, so that joining needs little more memory."""
    finals = []
    for count in rows:
        array = arrays.pop(0).reshape(-1, *shape)
        yield from in_blocks(array[:count])
        finals.append(array[count:] if isinstance(array, np.memmap) else array[count:].copy())
    for array in finals:
        yield from in_blocks(array)


def _tasks(tables: list[EpisodeTable], texts: list[str]) -> np.ndarray | None:
    """Tasks with the same text get the same number."""
    numbers, parts = {text: number for number, text in enumerate(texts)}, []
    for table in tables:
        if table.task is None:
            return None
        own = np.array([numbers[text] for text in table.metadata.tasks], np.int64)
        parts.append(own[table.task] if table.task.max(initial=0) < len(own) else table.task)
    return np.concatenate(parts)


def _sides(shape: Shape) -> list[int]:
    return [side for side in shape if side != 1] or [1]


def _bounds(outline: Outline) -> tuple[list[float], ...] | None:
    ends = outline.metadata.action_low, outline.metadata.action_high
    return None if None in ends else tuple(np.asarray(end, np.float32).tolist() for end in ends)
