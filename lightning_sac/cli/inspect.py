"""Describe a data set: its episodes, transitions, features and returns."""

import json
from typing import Any

from rich.console import Console
from rich.table import Table

from lightning_sac.cli.parser import CommandParser
from lightning_sac.data import formats
from lightning_sac.data.formats.arguments import add_read_arguments, read_options
from lightning_sac.data.summary import overview, summarize, summarize_clients
from lightning_sac.errors import UsageError
from lightning_sac.utils.display import print_table


def main(argv: list[str]) -> None:
    parser = CommandParser("inspect", __doc__)
    parser.add_argument("dataset", help="a path, a Minari id or a Hugging Face data set id")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--index_dir", "--index-dir", help="also describe each client of this index folder")
    add_read_arguments(parser)
    arguments = parser.parse_args(argv)

    recording = formats.read(arguments.dataset, read_options(arguments), keep=False)
    summary = summarize(recording)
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
    headers = ("Client", "Split", "Rows", "Transitions", "Episodes", "Mean reward")
    print_table(headers, map(_client_row, summary.get("clients", ())), names=2)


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
