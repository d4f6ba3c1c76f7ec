"""Under several ranks, each reads only the data sets that are its own."""

from collections.abc import Callable
from typing import TypeVar

from lightning_sac.core.distributed import DistributedContext
from lightning_sac.data.clients.fleet import Fleet, Member
from lightning_sac.data.clients.joining import Outline
from lightning_sac.data.clients.splits import Client
from lightning_sac.data.episodes import EpisodeTable
from lightning_sac.errors import UsageError, require

Value = TypeVar("Value")


def read_own(
    fleet: Fleet, ranks: DistributedContext, read_one: Callable[[Member], EpisodeTable]
) -> tuple[EpisodeTable, DistributedContext]:
    """This rank's rows, numbered as in the fleet, and its place among the ranks that share them."""
    sizes = {
        client: sum(file.stat().st_size for file in own.files()) for client, own in fleet.members.items()
    }
    owned = assign(ranks.gather(sizes))
    sharing = [rank for rank, clients in enumerate(owned) if clients == owned[ranks.rank]]
    parts = on_all_ranks(ranks, lambda: fleet.read(read_one, owned[ranks.rank]))
    seen = ranks.gather({client: Outline.of(part) for client, part in parts.items()})
    recording = fleet.joined(parts, {client: outline for own in seen for client, outline in own.items()})
    return recording, DistributedContext(sharing.index(ranks.rank), len(sharing))


def assign(sizes: list[dict[Client, int]]) -> list[list[Client]]:
    """Each rank's clients, given the bytes that it sees of each. A spare rank shares another's."""
    require(
        all(list(own) == list(sizes[0]) for own in sizes),
        "The ranks find different data sets. If each machine has its own files, give all ranks one list or "
        "dict of every client's path.",
    )
    largest = {client: max(own[client] for own in sizes) for client in sizes[0]}
    # What no rank sees on its disk is in memory or on a hub, or is reported as missing by its reader.
    sees = {c: [rank for rank, own in enumerate(sizes) if own[c] or not largest[c]] for c in largest}
    owner, load = {}, [0] * len(sizes)
    for client in sorted(largest, key=lambda client: (len(sees[client]), -largest[client])):
        owner[client] = min(sees[client], key=load.__getitem__)
        load[owner[client]] += largest[client] or 1
    owned = [[client for client in largest if owner[client] == rank] for rank in range(len(sizes))]
    for rank in (rank for rank in range(len(sizes)) if not load[rank]):
        visible = [
            other for other, own in enumerate(owned) if load[other] and all(rank in sees[c] for c in own)
        ]
        require(
            visible, f"Rank {rank} finds no data set on its machine that is left for it. Use fewer ranks."
        )
        owned[rank] = owned[max(visible, key=lambda other: load[other] / owned.count(owned[other]))]
    return owned


def on_all_ranks(ranks: DistributedContext, work: Callable[[], Value]) -> Value:
    """If the input of one rank is bad, all raise, and none is left waiting."""
    try:
        value = work()
    except UsageError as error:
        ranks.gather(str(error))
        raise
    for message in filter(None, ranks.gather("")):
        raise UsageError(message)
    return value
