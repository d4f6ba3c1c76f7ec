"""The results of `validate`, `test` and `predict`."""

from collections.abc import Mapping
from pathlib import Path

import torch
from rich.console import Console
from rich.table import Table
from torch import Tensor

from lightning_sac.training.evaluation import ROW_METRICS
from lightning_sac.utils.files import atomic_write


def print_results(results: Mapping[str, float]) -> None:
    overall, clients = Table("metric", "value"), Table("client", "rows", *ROW_METRICS)
    by_client: dict[str, dict[str, float]] = {}
    for name, value in results.items():
        _, *client, metric = name.split("/")
        if client:
            by_client.setdefault(client[0].removeprefix("client_"), {})[metric] = value
        else:
            overall.add_row(name, f"{value:.6g}")
    for name, own in by_client.items():
        clients.add_row(name, f"{own['rows']:,.0f}", *(f"{own[metric]:.4g}" for metric in ROW_METRICS))
    for table in (clients, overall):
        for column in table.columns[1:]:
            column.justify = "right"
        if table.row_count:
            Console(markup=False).print(table)


def write_predictions(batches: list[dict[str, Tensor]], path: Path) -> int:
    """One Parquet row for each row of the data set, in its order. Returns their number."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    columns = {name: torch.cat([batch[name] for batch in batches]) for name in batches[0]}
    order = columns["index"].argsort()
    table = {}
    for name, column in columns.items():
        values = pa.array(column[order].flatten().numpy())
        table[name] = (
            values if column.ndim == 1 else pa.FixedSizeListArray.from_arrays(values, column.shape[1])
        )
    with atomic_write(path, overwrite=True) as partial:
        pq.write_table(pa.table(table), partial)
    return len(order)
