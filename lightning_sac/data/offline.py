"""One rank's part of a data set, ready to be sampled."""

import warnings
from collections import Counter
from collections.abc import Callable
from functools import partial, reduce
from typing import NamedTuple

import numpy as np
import torch

from lightning_sac.core.batch import ABOVE_AVERAGE, CLIENT, Batch, RewardSummary, Rows
from lightning_sac.core.devices import to_device
from lightning_sac.core.distributed import DistributedContext
from lightning_sac.data.clients.splits import (
    EVERYONE,
    NO_ROWS,
    Client,
    Counts,
    Splits,
    assign_ranks,
    client_masses,
    clients_in,
    split_among_ranks,
)
from lightning_sac.data.episodes import EpisodeTable
from lightning_sac.data.formats.parsing import numeric_order
from lightning_sac.data.replay.memory import CPU, choose_device
from lightning_sac.data.replay.samplers import RowPool
from lightning_sac.data.replay.storage import SampleWindow, Storage
from lightning_sac.data.settings import SamplingSettings
from lightning_sac.data.statistics import combine, summarize_rewards


class Others(NamedTuple):
    """For a rank that has read only its own data sets: all ranks, and the counts of each part of the data."""

    ranks: DistributedContext
    counts: list[Counts]


class OfflineData:
    """Keeps the rows of this rank's clients and the public pool, and lets the others go.

    What a row yields does not depend on the other clients, nor on the rank that has it: its n-step window
    follows its own client's rows, and its frame stack follows the episode.

    Attributes:
        clients: All clients of all ranks.
        columns: The names of those that were joined into each key, and into the action.
        share: The probability that a row drawn by the sampling rule is one of this rank's.
    """

    def __init__(
        self,
        recording: EpisodeTable,
        splits: Splits,
        sampling: SamplingSettings,
        ranks: DistributedContext,
        device: torch.device = CPU,
        on_device: bool | None = None,
        frames: int = 1,
        others: Others | None = None,
    ) -> None:
        """`frames` is the length of a frame stack or of the history, whichever is longer.

        With `others`, `recording` is a part of the data, and `ranks` are those that have this part.
        """
        self.counts = _added(others.counts, list(recording.metadata.clients)) if others else splits.counts()
        self.columns = recording.metadata.joined
        self.clients, self.sampling = clients_in(self.counts), sampling
        self._all_ranks = others.ranks if others else DistributedContext()
        training = np.unique(np.concatenate([splits.joined("train"), splits.public]))
        rewards = np.zeros(len(training)) if recording.rewards is None else recording.rewards[training]
        self._outcomes = rewards, recording.terminated[training]

        own, masses = _own_part(splits, recording.episode, sampling, ranks, self.counts["train"])
        private, self._public_share = sum(masses), sampling.public_share
        self.share, self._masses = private or 1 / ranks.count, np.array(masses) / (private or 1)
        if others and (pool := self.counts["public"][EVERYONE]):  # Each rank has its own part of the pool.
            public = sampling.public_share * len(own.public) / pool / ranks.count
            self.share = (1 - sampling.public_share) * private + public
            self._public_share = public / (self.share or 1)
        elif others and not private:
            self.share = 1 / others.ranks.count
        pools = [(rows, splits.rows["train"][client]) for client, rows in own.rows["train"].items()]
        self._reach = np.concatenate([_reach(*pool) for pool in [*pools, (own.public, own.public)]])
        places = training.searchsorted(np.concatenate([own.joined("train"), own.public]))
        self._above_average = _above_average(recording.episode[training], rewards)[places]
        kept = _needed_rows(recording, splits, own, frames)
        restarts = _after_reserved(recording, splits.reserved)
        if ranks.rank == 0:
            _warn_of_short_stacks(recording, training, restarts, frames)
        place = np.arange(recording.num_rows)
        if len(kept) < recording.usable.sum() and not recording.memory_mapped:
            recording, place[kept] = recording.select(kept), np.arange(len(kept))
            restarts = np.intersect1d(restarts, kept)

        self._public = place[own.public]
        self._rows = {split: {c: place[rows] for c, rows in own.rows[split].items()} for split in own.rows}
        self._train = place[own.joined("train")]
        self._sizes = np.array([len(rows) for rows in self._rows["train"].values()], np.int64)
        nbytes = sum(array.nbytes for array in recording.observations.values())
        device = CPU if recording.memory_mapped else choose_device(nbytes, device, on_device)
        self.storage = Storage.of(recording, device)
        self._training = self.storage.without_history(place[restarts]) if len(restarts) else self.storage

    @property
    def size(self) -> int:
        """This rank's training rows."""
        return len(self._train) + len(self._public)

    def reward_summary(self, discount: float) -> RewardSummary:
        """Over the training rows of all ranks."""
        return reduce(combine, self._all_ranks.gather(summarize_rewards(*self._outcomes, discount)))

    def _locate(self, rows: np.ndarray, chosen: np.ndarray) -> tuple[Storage, np.ndarray, np.ndarray]:
        return self._training, rows[chosen], self._reach[chosen]

    def _gather(self, rows: np.ndarray, window: SampleWindow, chosen: np.ndarray) -> Batch:
        batch = self._training.gather(rows[chosen], window, self._reach[chosen])
        if not window.rated:
            return batch
        return batch.with_extras(
            {ABOVE_AVERAGE: to_device(torch.from_numpy(self._above_average[chosen]), batch.action.device)}
        )

    def pool(self, window: SampleWindow) -> RowPool:
        """This rank's training rows, client by client, and then the public ones."""
        rows = np.concatenate([self._train, self._public])
        masses = None if self.sampling.clients == "size" else self._masses
        share = self._public_share if len(self._train) else 1.0
        return RowPool(
            "dataset",
            range(len(rows)),
            len(rows),
            partial(self._gather, rows, window),
            self._sizes,
            masses,
            share if len(self._public) else 0,
            locate=partial(self._locate, rows),
        )

    def held_out(self, split: str, batch_size: int, window: SampleWindow) -> list[Callable[[], Batch]]:
        """This rank's rows of a split, once each: a function for each batch."""
        own = self._rows[split]
        rows = np.concatenate([NO_ROWS, *own.values()])
        number = {client: place for place, client in enumerate(self.clients)}
        clients = np.repeat([number[client] for client in own], [len(rows) for rows in own.values()])

        def batch(part: slice) -> Batch:
            client = torch.from_numpy(clients[part]).to(self.storage.actions.device)
            return self.storage.gather(rows[part], window).with_extras({CLIENT: client})

        return [partial(batch, slice(start, start + batch_size)) for start in range(0, len(rows), batch_size)]


def every_row(
    recording: EpisodeTable, starts: range, size: int, window: SampleWindow
) -> list[Callable[[], Rows]]:
    """A function for each batch that begins at `starts`. Rows without a transition are included."""
    storage = Storage.of(recording)

    def batch(start: int) -> Rows:
        rows = np.arange(start, min(start + size, recording.num_rows))
        numbers = torch.from_numpy(recording.index[rows]), torch.from_numpy(recording.episode[rows])
        return Rows(*storage.observe(rows, window), *numbers)

    return [partial(batch, start) for start in starts]


def _above_average(episode: np.ndarray, rewards: np.ndarray) -> np.ndarray:
    """The extra `ABOVE_AVERAGE`. The average is that of the returns over all rows."""
    returns = np.bincount(episode, rewards)[episode]
    better = returns * len(returns) > returns.sum()
    if not better.any() or better.all():
        return better.astype(np.float32)
    longer, shorter = (
        rows.sum() / np.count_nonzero(np.bincount(episode[rows])) for rows in (better, ~better)
    )
    return better * np.float32(max(longer / shorter, 1))


def _added(parts: list[Counts], order: list[Client]) -> Counts:
    """With the clients in this `order`, if they are in it."""
    place = {client: number for number, client in enumerate(order)}
    totals = {split: sum((Counter(part[split]) for part in parts), Counter[Client]()) for split in parts[0]}
    added = {
        split: dict(
            sorted(own.items(), key=lambda item: (place.get(item[0], 0), numeric_order(str(item[0]))))
        )
        for split, own in totals.items()
    }
    return added | {"public": {EVERYONE: totals["public"][EVERYONE]}}


def _reach(rows: np.ndarray, among: np.ndarray) -> np.ndarray:
    """For each of `rows`, how many consecutive rows of `among` begin with it."""
    among = np.sort(among, kind="stable")
    ends = np.append(among[:-1][np.diff(among) > 1], among[-1:])
    return ends[np.searchsorted(ends, rows)] - rows + 1


def _needed_rows(recording: EpisodeTable, splits: Splits, own: Splits, frames: int) -> np.ndarray:
    """A rank's rows, with those that their n-step windows and frame stacks lead to."""
    needed, episode = np.zeros(recording.num_rows, bool), recording.episode
    needed[own.joined(*own.rows)] = needed[own.public] = True
    followed = recording.followed
    for _ in range(frames - 1):
        needed |= followed & np.roll(needed, -1)
    for client, mine in own.rows["train"].items():
        if len(mine) < len(rows := splits.rows["train"][client]):
            needed[rows[np.isin(episode[rows], episode[mine])]] = True
    return np.flatnonzero(needed)


def _after_reserved(recording: EpisodeTable, reserved: np.ndarray | None) -> np.ndarray:
    """The rows whose episode has a held-out row just before them."""
    return NO_ROWS if reserved is None else reserved[recording.followed[reserved]] + 1


def _warn_of_short_stacks(
    recording: EpisodeTable, training: np.ndarray, restarts: np.ndarray, frames: int
) -> None:
    if count := np.isin(restarts, training).sum():
        warnings.warn(
            f"{count:,} of the {len(training):,} training rows of {recording.metadata.source} come right "
            f"after a held-out row. Its frame is not trained on, so their stacks of {frames} begin anew, as "
            "at the start of an episode. To avoid that, hold out whole episodes.",
            stacklevel=2,
        )


def _own_part(
    splits: Splits,
    episode: np.ndarray,
    sampling: SamplingSettings,
    ranks: DistributedContext,
    sizes: dict[Client, int],
) -> tuple[Splits, list[float]]:
    """This rank's rows, and the sampling mass of each of its training clients, given their whole `sizes`."""
    whole = client_masses(sizes, sampling.clients)
    masses = {
        client: whole[client] * (len(rows) / sizes[client]) for client, rows in splits.rows["train"].items()
    }
    owners = assign_ranks(splits, masses, ranks.count)
    rows: dict[str, dict[Client, np.ndarray]] = {split: {} for split in splits.rows}
    own_masses = []
    for split, clients in splits.rows.items():
        for client, all_rows in clients.items():
            if ranks.rank not in owners[client]:
                continue
            shares = split_among_ranks(all_rows, episode, len(owners[client]))
            mine = shares[owners[client].index(ranks.rank)]
            if split == "train":
                # Every rank must have something to sample, so too few rows to go round are replicated.
                scarce = len(all_rows) < len(shares)
                mine, part = (all_rows, 1 / len(shares)) if scarce else (mine, len(mine) / len(all_rows))
                own_masses.append(masses[client] * part)
            rows[split][client] = mine
    return Splits(rows, splits.public), own_masses
