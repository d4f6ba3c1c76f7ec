"""The results of `validate`, `test` and `predict`."""

import re
from collections.abc import Mapping

import torch
from torch import Tensor

from lightning_sac.training.evaluation import ROW_METRICS
from lightning_sac.utils.display import print_table
from lightning_sac.utils.files import atomic_write


def print_results(results: Mapping[str, float]) -> None:
    columns = ("rows", *ROW_METRICS)
    found = (re.fullmatch(r"(\w+/client_(.*))/rows", name, re.DOTALL) for name in results)
    overall, clients = dict(results), []
    for client in filter(None, found):
        rows, *metrics = (overall.pop(f"{client[1]}/{column}") for column in columns)
        clients.append([client[2], f"{rows:,.0f}", *(f"{value:.4g}" for value in metrics)])
    print_table(("client", *columns), clients)
    print_table(("metric", "value"), [(name, f"{value:.6g}") for name, value in overall.items()])


def write_predictions(batches: list[dict[str, Tensor]], path: str) -> int:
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
