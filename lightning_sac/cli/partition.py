"""Share the episodes of a data set out among clients, as index pickles."""

import argparse
from dataclasses import fields
from pathlib import Path

import numpy as np

from lightning_sac.cli.parser import CommandParser
from lightning_sac.data.clients import fleet
from lightning_sac.data.clients.partition import (
    SKEWS,
    Partition,
    PartitionSettings,
    check_target,
    partition_episodes,
    write_partition,
)
from lightning_sac.data.episodes import EpisodeTable
from lightning_sac.data.formats.arguments import add_read_arguments, read_options
from lightning_sac.data.indices import SPLITS

MAX_CLIENTS_SHOWN = 20


def main(argv: list[str]) -> None:
    arguments = _parser().parse_args(argv)
    out, overwrite, options = arguments.out.expanduser(), arguments.overwrite, read_options(arguments)
    # Reading can take minutes, so what can be checked without the data comes first.
    settings = PartitionSettings(
        **{own.name: getattr(arguments, own.name) for own in fields(PartitionSettings)}
    )
    check_target(out, overwrite)
    recording = fleet.read(arguments.dataset if len(arguments.dataset) > 1 else arguments.dataset[0], options)
    partition = partition_episodes(recording, settings)
    write_partition(partition, recording, out, overwrite, options)
    print(*_table(partition, recording), *_notes(partition, recording, settings), sep="\n")
    count = len(partition.clients)
    print(f"Wrote the indices of {count} client{'s' if count > 1 else ''} to {out}")


def _parser() -> argparse.ArgumentParser:
    parser = CommandParser("partition", __doc__)
    parser.add_argument("dataset", metavar="DATASET", nargs="+", help="the data set to share out, or several")
    parser.add_argument("out", metavar="OUT", type=Path, help="the index folder to write")
    parser.add_argument(
        "--clients", metavar="N", type=int, help="how many clients; by default, one for each data set"
    )
    parser.add_argument(
        "--skew",
        choices=SKEWS,
        default=PartitionSettings.skew,
        help="how clients differ: not at all (default), in Dirichlet sizes, in return, or in task",
    )
    for name, text in {
        "alpha": "Dirichlet concentration for --skew size; smaller is more uneven",
        "val": "share of each client's episodes for validation",
        "test": "share of each client's episodes for testing",
        "public": "share of all episodes for the public pool",
        "seed": "fixes every choice",
    }.items():
        default = getattr(PartitionSettings, name)
        parser.add_argument(f"--{name}", type=type(default), default=default, help=f"{text} ({default})")
    parser.add_argument("--overwrite", action="store_true", help="replace an existing index folder")
    add_read_arguments(parser)
    return parser


def _table(partition: Partition, recording: EpisodeTable) -> list[str]:
    lengths, returns = np.diff(recording.episode_bounds()), recording.episode_returns()

    def row(name: str, splits: list[np.ndarray]) -> list[str]:
        cells = [f"{len(episodes):,} ({lengths[episodes].sum():,})" for episodes in splits]
        mean = "-" if returns is None else f"{returns[np.concatenate(splits)].mean():,.1f}"
        return [name, *cells, *["-"] * (len(SPLITS) - len(cells)), mean]

    clients = partition.clients
    rows = [["client", *SPLITS, "mean return"]]
    rows += [
        row(str(i), list(splits.values()))
        for i, splits in list(partition.named().items())[:MAX_CLIENTS_SHOWN]
    ]
    if len(clients) > MAX_CLIENTS_SHOWN:
        rows.append(["...", *[""] * (len(SPLITS) + 1)])
    rows.append(row("all", [np.concatenate([client[split] for client in clients]) for split in SPLITS]))
    if len(partition.public):
        rows.append(row("public", [partition.public]))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["Episodes (rows):", *("  ".join(map(str.rjust, cells, widths)).rstrip() for cells in rows)]


def _notes(partition: Partition, recording: EpisodeTable, settings: PartitionSettings) -> list[str]:
    notes = []
    for split in ("val", "test"):
        without = sum(not len(client[split]) for client in partition.clients)
        if without and getattr(settings, split):
            notes.append(f"Clients with too few episodes for a {split} split: {without}.")
    assigned = len(partition.public) + sum(
        len(part) for client in partition.clients for part in client.values()
    )
    if left_out := len(recording.episode_bounds()) - 1 - assigned:
        notes.append(f"Episodes left out because they hold no transition: {left_out}.")
    return notes
