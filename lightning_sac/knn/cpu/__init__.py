"""The CPU backend: numba kernels on Python threads.

Everything here works on NumPy views. A large torch operation would wake torch's OpenMP threads,
which spin beside ours afterwards and hang in a forked child.
"""

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from lightning_sac.knn.checks import refuse_non_finite
from lightning_sac.knn.cpu.forest import build_forest
from lightning_sac.knn.cpu.query import Search, make_scratch, query
from lightning_sac.knn.cpu.runtime import kernel, share
from lightning_sac.knn.metric import rounding_margin

COORDINATES_PER_THREAD = 4096  # with fewer, waking a thread costs more than it saves
Clouds = tuple[ndarray, ndarray]


def search(x: Tensor, k: int, batch: Tensor | None, loop: bool, sq_radius: float) -> tuple[Tensor, Tensor]:
    """Neighbour indices and squared distances `[N, k]`, nearest first."""
    index = np.empty((len(x), k), np.int64)
    sq_distance = torch.empty(len(x), k, dtype=x.dtype, device="cpu")
    _fill(x, _clouds(len(x), batch), loop, sq_radius, index, sq_distance.numpy())
    return torch.from_numpy(index), sq_distance


def edges(x: Tensor, k: int, batch: Tensor | None, loop: bool, sq_radius: float, centre_row: int) -> Tensor:
    """The edge index `[2, E]`, with the centres in `centre_row`."""
    order, sizes = _clouds(len(x), batch)
    pairs = np.empty((2, len(x), min(k, int(sizes.max()))), np.int64)
    neighbours = pairs[1 - centre_row]
    _fill(x, (order, sizes), loop, sq_radius, neighbours, None)
    pairs[centre_row] = np.arange(len(x))[:, None]
    flat = pairs.reshape(2, -1)
    if neighbours[:, -1].min() < 0:
        flat = flat.compress(neighbours.ravel() >= 0, axis=1)
    return torch.from_numpy(flat)


def _clouds(points: int, batch: Tensor | None) -> Clouds:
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
    x: Tensor, clouds: Clouds, loop: bool, sq_radius: float, index: ndarray, sq_distance: ndarray | None
) -> None:
    """Write the neighbours nearest first, or by index if no distances are wanted."""
    points, (order, sizes) = np.ascontiguousarray(x.detach().numpy()), clouds
    if not np.isfinite(points).all():
        refuse_non_finite(x)
    largest = int(sizes.max())
    k = min(index.shape[1] - loop, largest - 1)
    distances = np.empty((0, 0), points.dtype) if sq_distance is None else sq_distance
    task = Search(points, index, distances, k, int(loop), sq_distance is None, sq_radius, *rounding_margin(x))
    threads = min(torch.get_num_threads(), 1 + points.size // COORDINATES_PER_THREAD)
    forest = build_forest(points, order, sizes, k, threads)
    share(lambda counter: query(counter, forest, task, make_scratch(largest, k, points.dtype)), threads)


def argmax(table: Tensor, index: Tensor) -> Tensor:
    """`[M, F]`: for each feature, the first of the rows `index[m]` that holds its maximum.

    This is max aggregation's inner loop, which torch's `embedding_bag` does not vectorise on the CPU.
    """
    values = table.detach().to(torch.promote_types(table.dtype, torch.float32)).contiguous().numpy()
    winners = np.empty((len(index), table.shape[1]), np.int64)
    _argmax(values, index.contiguous().numpy(), np.empty(table.shape[1], values.dtype), winners)
    return torch.from_numpy(winners)


@kernel
def _argmax(table: ndarray, index: ndarray, best: ndarray, winners: ndarray) -> None:
    for point in range(len(index)):
        for feature in range(len(best)):
            best[feature], winners[point, feature] = -np.inf, index[point, 0]
        for column in range(index.shape[1]):
            row = index[point, column]
            for feature in range(len(best)):
                value, held, holder = table[np.uint64(row), feature], best[feature], winners[point, feature]
                wins = (value > held) | (value != value)  # NaN must not be hidden
                best[feature] = value if wins else held
                winners[point, feature] = holder + (row - holder) * wins  # avoids slow masked stores
