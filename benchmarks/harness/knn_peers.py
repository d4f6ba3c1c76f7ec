"""Our kNN kernel and its peers on one batch of clouds."""

import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import faiss
import numpy as np
import torch
from pykdtree.kdtree import KDTree as PyKDTree
from scipy.spatial import KDTree
from threadpoolctl import threadpool_limits

from lightning_sac.knn import knn, knn_graph

PEERS = ["SciPy", "pykdtree", "faiss", "cdist + topk"]
SLOW = 2.0  # seconds; a call that takes longer is not repeated

Run = Callable[[], Any]


def make_clouds(kind: str, clouds: int, points: int, dims: int) -> np.ndarray:
    """Uniform points, or 8 Gaussian clusters a cloud whose widths differ up to tenfold."""
    rng = np.random.default_rng(0)
    if kind == "uniform":
        return rng.random((clouds, points, dims), np.float32)
    centres, widths = rng.random((clouds, 8, dims)), 10 ** rng.uniform(-2, -1, (clouds, 8, 1))
    member = np.arange(clouds)[:, None], rng.integers(8, size=(clouds, points))
    return (centres[member] + widths[member] * rng.normal(size=(clouds, points, dims))).astype(np.float32)


class Spread:
    """Map a function over items: in turn, or on a pool whose threads each use one OpenMP thread."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self.pool = ThreadPoolExecutor(threads, initializer=self._single_threaded)

    @staticmethod
    def _single_threaded() -> None:
        torch.get_num_threads()  # torch sets a thread's count on first use, which would undo ours
        threadpool_limits(1, "openmp")

    def __call__(
        self, function: Callable[[Any], Any], items: Sequence[Any] | np.ndarray, pooled: bool
    ) -> list[Any]:
        if not pooled:
            return [function(item) for item in items]
        step = math.ceil(len(items) / (4 * self.threads))
        shares = [items[start : start + step] for start in range(0, len(items), step)]
        done = self.pool.map(lambda share: [function(item) for item in share], shares)
        return [result for share in done for result in share]


def peer_setups(x: np.ndarray, k: int, spread: Spread, device: str) -> Iterator[tuple[str, Run]]:
    """Ways to run each peer. Each returns pieces that join into indices `[clouds * points, k]`."""

    def scipy(cloud: np.ndarray, leaf: int, workers: int) -> np.ndarray:
        return KDTree(cloud, leaf, balanced_tree=False).query(cloud, k, workers=workers)[1]

    def pykdtree(cloud: np.ndarray, leaf: int) -> np.ndarray:
        return PyKDTree(cloud, leaf).query(cloud, k, sqr_dists=True)[1]

    def flat_faiss(pooled: bool, blas_from: int) -> list[np.ndarray]:
        faiss.cvar.distance_compute_blas_threshold = blas_from
        return spread(lambda cloud: faiss.knn(cloud, cloud, k)[1], x, pooled)

    def cdist(chunk: tuple[torch.Tensor, torch.Tensor]) -> torch.Tensor:
        return torch.cdist(*chunk).topk(k, largest=False, sorted=False).indices

    for pooled in (True, False) if len(x) > 1 else (False,):
        workers = 1 if pooled else spread.threads
        for leaf in (16, 48):
            yield "SciPy", partial(spread, partial(scipy, leaf=leaf, workers=workers), x, pooled)
            yield "pykdtree", partial(spread, partial(pykdtree, leaf=leaf), x, pooled)
        for blas_from in (1, 2**31 - 1):
            yield "faiss", partial(flat_faiss, pooled, blas_from)

    tensor, points = torch.from_numpy(x).to(device), x.shape[1]
    for pairs in (2**18, 2**22) if device == "cpu" else (2**24, 2**28):
        if pairs < 32 * points:
            continue
        groups = tensor.split(max(1, pairs // points**2))
        chunks = [(rows, group) for group in groups for rows in group.split(pairs // points, 1)]
        for pooled in (True, False) if device == "cpu" else (False,):
            yield "cdist + topk", partial(spread, cdist, chunks, pooled)


def timed(run: Run, device: str) -> tuple[float, Any]:
    """Seconds for one call, and its result."""
    start = time.perf_counter()
    result = run()
    if device != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter() - start, result


def burst(run: Run, device: str, calls: int) -> list[float]:
    """Time calls in a row, once the threads of whatever ran before have stopped spinning."""
    time.sleep(0.05)
    times = [timed(run, device)[0]]
    return times if times[0] > SLOW else [timed(run, device)[0] for _ in range(calls)]


def agreement(pieces: list[Any], expected: np.ndarray) -> float:
    """The share of points for which a peer found exactly the expected set of neighbours."""
    rows = [np.asarray(piece.cpu() if torch.is_tensor(piece) else piece) for piece in pieces]
    found = np.concatenate([piece.reshape(-1, expected.shape[1]) for piece in rows])
    return float((np.sort(found) == expected).all(1).mean())


def measure(
    x: np.ndarray, k: int, spread: Spread, device: str, rounds: int
) -> tuple[dict[str, float], dict[str, float]]:
    """Median milliseconds of each contender, and how far each peer agrees with us."""
    clouds, points, dims = x.shape
    flat = torch.from_numpy(x).reshape(-1, dims).to(device)
    batch = torch.arange(clouds, device=device).repeat_interleave(points)
    runs: dict[str, Run] = {
        "knn": partial(knn, flat, k, batch),
        "knn_graph": partial(knn_graph, flat, k, batch),
    }
    index = runs["knn"]()[0].cpu().numpy()
    if not np.array_equal(runs["knn_graph"]()[1].cpu().numpy(), np.sort(index).ravel()):
        raise SystemExit("knn and knn_graph disagree")
    expected = np.sort(np.column_stack([np.arange(len(index)), index]) % points)

    best, agrees = dict.fromkeys(PEERS, math.inf), {}
    for name, run in peer_setups(x, k + 1, spread, device):
        seconds, pieces = timed(run, device)
        if seconds < SLOW:
            seconds = min(seconds, *burst(run, device, 2))
        if seconds < best[name]:
            best[name], runs[name], agrees[name] = seconds, run, agreement(pieces, expected)
    # SciPy works in float64 and must match. The others round in float32, so some near ties differ.
    if agrees["SciPy"] < 1 or min(agrees.values()) < 0.8:
        raise SystemExit(f"the results disagree: {agrees}")

    times = {name: [best[name]] if best.get(name, 0) > SLOW else [] for name in runs}
    for _ in range(rounds):  # taking turns spreads any drift of the machine over everyone
        for name, run in runs.items():
            if best.get(name, 0) <= SLOW:
                times[name] += burst(run, device, 3)
    return {name: 1000 * statistics.median(seconds) for name, seconds in times.items()}, agrees


def milliseconds(kind: str, shape: list[int], threads: int, device: str, rounds: int) -> list[dict[str, Any]]:
    """A row for each contender. `shape` is the clouds, points, dimensions and k."""
    clouds, points, dims, k = shape
    times, agrees = measure(make_clouds(kind, clouds, points, dims), k, Spread(threads), device, rounds)
    return [
        {"contender": name, "milliseconds": round(value, 2), "agreement": round(agrees.get(name, 1.0), 5)}
        for name, value in times.items()
    ]
