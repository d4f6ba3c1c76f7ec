"""The CPU backend: numba kernels on Python threads.

Everything here works on NumPy views. A large torch operation would wake torch's OpenMP threads,
which spin beside ours afterwards and hang in a forked child.
"""

import numpy as np
import torch
from torch import Tensor

from lightning_sac.knn.checks import refuse_non_finite
from lightning_sac.knn.cpu.forest import plant
from lightning_sac.knn.cpu.pooling import argmax
from lightning_sac.knn.cpu.query import SearchOptions, make_scratch, query
from lightning_sac.knn.cpu.runtime import share
from lightning_sac.knn.metric import rounding_margin

__all__ = ["argmax", "edges", "search"]

COORDINATES_PER_THREAD = 4096  # with fewer, waking a thread costs more than it saves


def search(x: Tensor, k: int, batch: Tensor | None, loop: bool, sq_radius: float) -> tuple[Tensor, Tensor]:
    """Neighbour indices and squared distances `[N, k]`, nearest first."""
    index = np.empty((len(x), k), np.int64)
    sq_distance = torch.empty(len(x), k, dtype=x.dtype, device="cpu")
    _fill(x, *_clouds(len(x), batch), loop, sq_radius, index, sq_distance.numpy())
    return torch.from_numpy(index), sq_distance


def edges(x: Tensor, k: int, batch: Tensor | None, loop: bool, sq_radius: float, centre_row: int) -> Tensor:
    """The edge index `[2, E]`, with the centres in `centre_row`."""
    order, sizes = _clouds(len(x), batch)
    pairs = np.empty((2, len(x), min(k, int(sizes.max()))), np.int64)
    neighbours = pairs[1 - centre_row]
    _fill(x, order, sizes, loop, sq_radius, neighbours, None)
    pairs[centre_row] = np.arange(len(x))[:, None]
    flat = pairs.reshape(2, -1)
    if neighbours[:, -1].min() < 0:
        flat = flat.compress(neighbours.ravel() >= 0, axis=1)
    return torch.from_numpy(flat)


def _clouds(points: int, batch: Tensor | None) -> tuple[np.ndarray, np.ndarray]:
    """The rows grouped by cloud, and the size of each cloud."""
    order = np.arange(points, dtype=np.int32)
    if batch is None:
        return order, np.array([points], np.int64)
    ids = batch.numpy()
    if (ids[1:] < ids[:-1]).any():
        order = ids.argsort(kind="stable").astype(np.int32)
        ids = ids[order]
    bounds = np.concatenate(([0], np.flatnonzero(ids[1:] != ids[:-1]) + 1, [points]))
    return order, bounds[1:] - bounds[:-1]


def _fill(
    x: Tensor,
    order: np.ndarray,
    sizes: np.ndarray,
    loop: bool,
    sq_radius: float,
    index: np.ndarray,
    sq_distance: np.ndarray | None,
) -> None:
    """Write the neighbours nearest first, or by index if no distances are wanted."""
    points = np.ascontiguousarray(x.detach().numpy())
    if not np.isfinite(points).all():
        refuse_non_finite(x)
    largest = int(sizes.max())
    k = min(index.shape[1] - loop, largest - 1)
    settings = SearchOptions(k, int(loop), sq_distance is None, sq_radius, *rounding_margin(x))
    distances = np.empty((0, 0), points.dtype) if sq_distance is None else sq_distance
    threads = min(torch.get_num_threads(), 1 + points.size // COORDINATES_PER_THREAD)
    forest = plant(points, order, sizes, k, threads)

    def work(counter: np.ndarray) -> None:
        scratch = make_scratch(largest, k, points.dtype)
        query(counter, forest, points, settings, scratch, index, distances)

    share(work, threads)
