"""Describe a data set: its episodes, transitions, features and returns."""

import json
from dataclasses import replace
from typing import Any

from rich.console import Console
from rich.table import Table

from lightning_sac.cli.parser import CommandParser
from lightning_sac.data.clients import fleet
from lightning_sac.data.episodes import EpisodeTable
from lightning_sac.data.formats.arguments import add_read_arguments, read_options
from lightning_sac.data.formats.options import ReadOptions, UnnamedColumns, as_flags
from lightning_sac.data.summary import overview, summarize, summarize_clients, summarize_data_sets
from lightning_sac.errors import UsageError
from lightning_sac.utils.display import print_table


def main(argv: list[str]) -> None:
    parser = CommandParser("inspect", __doc__)
    parser.add_argument(
        "dataset", nargs="+", help="a path, a pattern, a Minari id or a Hugging Face id; or several"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--index_dir", "--index-dir", help="also describe each client of this index folder")
    add_read_arguments(parser)
    arguments = parser.parse_args(argv)

    dataset = arguments.dataset if len(arguments.dataset) > 1 else arguments.dataset[0]
    recording, suggested = _read(dataset, read_options(arguments))
    summary: dict[str, Any] = summarize(recording) | ({"suggested": suggested} if suggested else {})
    if recording.metadata.clients:
        summary["clients"] = summarize_data_sets(recording)
    if arguments.index_dir is not None:
        summary["clients"] = summarize_clients(recording, arguments.index_dir)
        if not summary["clients"]:
            raise UsageError(
                f"{arguments.index_dir} holds no index pickles. Write some with `lightning-sac partition`."
            )
    if arguments.json:
        print(json.dumps(summary, indent=2))
        return
    Console(markup=False, highlight=False, emoji=False).print(_overview(summary))
    if suggested:
        print("The columns were chosen by their names. Check them, and then give fit these options:")
        print(f"  {as_flags(suggested)}")
    headers = ("Client", "Split", "Rows", "Transitions", "Episodes", "Mean reward")
    print_table(headers, map(_client_row, summary.get("clients", ())), names=2)


def _read(dataset: Any, options: ReadOptions) -> tuple[EpisodeTable, dict[str, Any]]:
    """A table whose columns have no usual names is read as the names suggest. Returns those options."""
    try:
        return fleet.read(dataset, options, keep=False), {}
    except UnnamedColumns as error:
        try:
            return fleet.read(dataset, replace(options, **error.suggested), keep=False), error.suggested
        except UnnamedColumns:
            raise error from None


def _overview(summary: dict[str, Any]) -> Table:
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    for label, text in overview(summary).items():
        if text:
            table.add_row(label, text)
    return table


def _client_row(client: dict[str, Any]) -> list[str]:
    counts = (f"{client[name]:,}" for name in ("rows", "transitions", "episodes"))
    reward = "-" if client["mean_reward"] is None else f"{client['mean_reward']:.4g}"
    return [str(client["client"]), client["split"], *counts, reward]
