"""Which rows each client holds, and which rank trains on them."""

import warnings
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import numpy as np

from lightning_sac.data import indices
from lightning_sac.data.episodes import EpisodeTable
from lightning_sac.errors import require

Client = int | str
Counts = dict[str, dict[Client, int]]
"""The transitions of each client in each split, and in the public pool."""
NO_ROWS = np.zeros(0, np.int64)
HELD_OUT = ("val", "test")
EVERYONE = "all"
"""The one client of a data set without an index folder."""


@dataclass(frozen=True)
class Splits:
    """Positions in a recording, all of which yield a transition.

    Attributes:
        rows: For "train", "val" and "test", each client's rows.
        public: The rows that all clients share.
        skipped: How many indices named a row that yields no transition.
        held_out: For "val" and "test", the row numbers in the chosen clients' files.
        reserved: The rows that the folder holds out, for any of its clients. Only frame stacks need them.
    """

    rows: dict[str, dict[Client, np.ndarray]]
    public: np.ndarray
    skipped: int = 0
    held_out: dict[str, np.ndarray] = field(default_factory=dict)
    reserved: np.ndarray | None = None

    @property
    def clients(self) -> list[Client]:
        return list(dict.fromkeys(client for split in self.rows.values() for client in split))

    def joined(self, *splits: str) -> np.ndarray:
        return np.concatenate([NO_ROWS, *(rows for split in splits for rows in self.rows[split].values())])

    def counts(self) -> Counts:
        counts = {
            split: {client: len(rows) for client, rows in own.items()} for split, own in self.rows.items()
        }
        return counts | {"public": {EVERYONE: len(self.public)}}


def clients_in(counts: Counts) -> list[Client]:
    return list(dict.fromkeys(client for split in indices.SPLITS for client in counts[split]))


def describe_counts(counts: Counts, skipped: int) -> str:
    sizes, clients = {split: sum(own.values()) for split, own in counts.items()}, clients_in(counts)
    text = ", ".join(f"{size:,} {name}" for name, size in sizes.items() if size) + " transitions"
    if clients != [EVERYONE]:
        text += f" of {len(clients)} client{'s' if len(clients) != 1 else ''}"
    return text + (f"; {skipped:,} rows yield none and are skipped." if skipped else ".")


def by_data_set(recording: EpisodeTable) -> Splits:
    """All rows are for training. Each data set of a fleet is a client, and any other is one."""
    usable = np.flatnonzero(recording.usable)
    train: dict[Client, np.ndarray] = {EVERYONE: usable}
    if clients := recording.metadata.clients:
        parts = np.split(usable, np.searchsorted(recording.client_numbers()[usable], range(1, len(clients))))
        train = {client: rows for client, rows in zip(clients, parts, strict=True) if len(rows)}
    return Splits({"train": train, "val": {}, "test": {}}, NO_ROWS, recording.num_rows - len(usable))


def load_splits(
    recording: EpisodeTable, folder: Path, chosen: Sequence[Client] | None, needed: str, stacks: bool = False
) -> Splits:
    """Read an index folder. Each chosen client must have a file: for training, or of the `needed` split.

    A row that any client holds out, chosen or not, is no training row. `stacks` need to know those rows.
    """
    files, size = indices._index_files(folder), recording.stored_rows

    @cache
    def read(path: Path | None) -> np.ndarray:
        return NO_ROWS if path is None else indices.read_indices(path, size)

    named = {}
    for split, paths in files.clients.items():
        for client in paths if chosen is None else dict.fromkeys(_spelled(c, paths) for c in chosen):
            if client in paths:
                named[split, client] = read(paths[client])
            elif split == "train" and client not in files.clients[needed]:
                named[split, client] = indices.load_client_indices(folder, split, client, num_rows=size)
    require(named, f"{folder} holds no client's indices, such as train_indices/client_0_indices.pkl.")
    held_out = {s: np.concatenate([NO_ROWS, *(named[n] for n in named if n[0] == s)]) for s in HELD_OUT}
    barred = np.concatenate([NO_ROWS, *(read(path) for s in HELD_OUT for path in files.clients[s].values())])
    reserved = np.flatnonzero(np.isin(recording.index, barred)) if stacks else None

    lists = [*named.values(), read(files.public)]
    trains = np.repeat([*(split == "train" for split, _ in named), True], [len(rows) for rows in lists])
    overlap = trains & np.isin(np.concatenate(lists), barred)
    if needed == "train" and overlap.any():
        text = f"{overlap.sum():,} of the train and public indices in {folder} overlap with val or test ones"
        require(overlap.sum() < trains.sum(), f"All {text}, so none is left to train on. Hold out fewer.")
        warnings.warn(f"{text}. Those rows are held out, and not trained on.", stacklevel=2)
    positions = recording.positions(np.concatenate(lists))
    usable = (positions >= 0) & recording.usable[positions]
    kept = usable & ~overlap
    cuts = np.cumsum([len(rows) for rows in lists])[:-1]
    *own, public = (
        rows[keep] for rows, keep in zip(np.split(positions, cuts), np.split(kept, cuts), strict=True)
    )
    rows: dict[str, dict[Client, np.ndarray]] = {split: {} for split in indices.SPLITS}
    for (split, client), client_rows in zip(named, own, strict=True):
        if len(client_rows):
            rows[split][client] = client_rows
    return Splits(rows, public, int((~usable).sum()), held_out, reserved)


def client_masses(sizes: dict[Client, int], rule: str) -> dict[Client, float]:
    """The probability that a private row of a batch comes from each client, given their training rows."""
    weights = {client: size if rule == "size" else 1 for client, size in sizes.items()}
    total = sum(weights.values())
    return {client: weight / total for client, weight in weights.items()}


def assign_ranks(splits: Splits, masses: dict[Client, float], count: int) -> dict[Client, list[int]]:
    """The ranks of each client: one, or several if there are fewer clients than ranks. Loads are balanced."""
    largest_first = sorted(masses, key=lambda client: -masses[client])
    owners: dict[Client, list[int]] = {}
    load = np.zeros(count)
    for client in largest_first:
        owners[client] = [int(load.argmin())]
        load[owners[client]] += masses[client]
    for rank in range(len(masses), count if masses else 0):
        owners[max(masses, key=lambda client: masses[client] / len(owners[client]))].append(rank)
    held_out_only = [client for client in splits.clients if client not in owners]
    return owners | {client: [place % count] for place, client in enumerate(held_out_only)}


def split_among_ranks(rows: np.ndarray, episode: np.ndarray, shares: int) -> list[np.ndarray]:
    """Share one client's rows among ranks: whole episodes in turn if there are enough, else runs of rows."""
    if shares == 1:
        return [rows]
    numbers, turn = np.unique(episode[rows], return_inverse=True)
    if len(numbers) < shares:
        return np.array_split(rows, shares)
    return [rows[turn % shares == share] for share in range(shares)]


def _spelled(client: Client, present: Collection[Client]) -> Client:
    return int(client) if client not in present and str(client).isdigit() else client
