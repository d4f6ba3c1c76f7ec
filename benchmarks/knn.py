"""The kNN kernel beside SciPy, pykdtree, faiss and cdist + topk. A part replaces its file in results/.

python benchmarks/knn.py search [--threads 2] [--rows 0 1] [--device cuda]
python benchmarks/knn.py search --busy --rows 4 --output benchmarks/results/knn_busy.csv
"""

import statistics
import tempfile
import time
from collections.abc import Sequence
from contextlib import nullcontext
from itertools import product
from pathlib import Path

import torch
from harness.command import Bench, main
from harness.records import Rows, cell, every_row, grouped, table
from harness.runner import busy_process

from lightning_sac.knn import knn

# clouds, points, dimensions, k
SHAPES = [(4, 2500, 5, 10), (256, 64, 3, 8), (256, 512, 3, 16), (1, 100_000, 3, 16), (32, 1024, 64, 20)]
OURS = ("knn", "knn_graph")


def search(
    bench: Bench,
    rows: Sequence[int] = tuple(range(len(SHAPES))),
    threads: int | None = None,
    rounds: int = 3,
    busy: bool = False,
    device: str = "cpu",
) -> None:
    """Milliseconds for a whole batch, by default with a thread for each core. `busy` adds a busy process.

    Each peer is tried in several set-ups (its own threads or a thread pool over clouds, leaf and chunk
    sizes), and its fastest on each row is the one timed. Peers get their input already split into clouds and
    return their raw k + 1 neighbours, with no removal of the point itself and no edge index. A round is 3
    timed calls of each. On CUDA our kernel and cdist + topk run on the GPU, and the other peers on the CPU.
    """
    threads = threads or len(bench.cores)
    with busy_process(bench.cores) if busy else nullcontext():
        for kind, row in product(("uniform", "clustered"), rows):
            job = {"kind": kind, "shape": SHAPES[row], "threads": threads, "device": device, "rounds": rounds}
            labels = job | {"shape": "{} x {:,} x {}, {}".format(*SHAPES[row]), "busy": busy}
            bench.run(labels, "harness.knn_peers:milliseconds", job, all_cores=True, threads=threads)


def search_table(rows: Rows) -> str:
    names = [name for (name,) in grouped(rows, "contender")]
    names.sort(key=lambda name: name not in OURS)
    lines, ratios = [], []
    for key, group in grouped(rows, "shape", "kind").items():
        times = {row["contender"]: float(row["milliseconds"]) for row in group}
        best_peer = min(times[name] for name in names if name not in OURS)
        ratios.append(best_peer / max(times[name] for name in OURS))
        lines.append([*key, *(cell(times[name], ",.1f") for name in names), cell(ratios[-1], ".2f")])
    shares = [
        f"{name} {min(float(row['agreement']) for row in group):.3%}"
        for (name,), group in grouped(rows, "contender").items()
        if name not in OURS
    ]
    return (
        f"{table(['Clouds x points x dims, k', 'Points', *names, 'Ratio'], lines)}\n\n"
        "The ratio is the best peer's time over that of the slower of our two forms. Its geometric mean is "
        f"{statistics.geometric_mean(ratios):.2f}, and its smallest {min(ratios):.2f}.\n"
        f"Points with the same neighbours as ours, on each peer's worst row: {', '.join(shares)}."
    )


def start(bench: Bench) -> None:
    """Seconds of the first search in a process: with an empty cache, and with the kernel compiled before."""
    with tempfile.TemporaryDirectory() as cache:
        for run in ("first", "second"):
            bench.run({"run": run}, time_first_search, {}, cache=Path(cache))


def time_first_search() -> dict[str, float]:
    points, begun = torch.rand(100, 3), time.perf_counter()
    knn(points, 4)
    return {"seconds": round(time.perf_counter() - begun, 2)}


if __name__ == "__main__":
    main(__doc__, {search: search_table, start: every_row}, resumes=False)
