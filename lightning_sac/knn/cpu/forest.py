"""One k-d tree for each cloud, with leaves of one vector's width."""

from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from lightning_sac.core.jit import helper
from lightning_sac.knn.cpu.runtime import aligned, claim, kernel, share
from lightning_sac.knn.cpu.simd import LANES

NO_SPLIT = -1
LARGEST_WITHOUT_TREE = 64  # up to this many points, comparing all pairs is faster
AXIS_SAMPLE = 16  # points looked at to choose a node's axis


class Forest(NamedTuple):
    """The trees of all clouds, for `L` leaves in `D` dimensions.

    Nodes are numbered in preorder, from twice the cloud's first leaf: the left child follows its
    parent, and the right child is `right_child(forest, node)`.
    """

    first_point: ndarray  # [clouds + 1]
    first_leaf: ndarray  # [clouds + 1]
    cloud: ndarray  # [L] the cloud of each leaf
    ids: ndarray  # [L, LANES] rows of x; a cloud's last leaf is padded with -1
    tiles: ndarray  # [L * D, LANES] their coordinates, padded with NaN
    span: ndarray  # [2L, 2] a node's first leaf and the one after its last
    axis: ndarray  # [2L] the axis that a node splits, or NO_SPLIT
    split: ndarray  # [2L] and where
    low: ndarray  # [2L, D] the box around a node's points
    high: ndarray  # [2L, D]


def build_forest(x: ndarray, order: ndarray, sizes: ndarray, k: int, threads: int) -> Forest:
    """Build the trees of the clouds that lie one after another in `x[order]`; shuffles `order`."""
    dims = x.shape[1]
    leaf_counts = -(-sizes // LANES)
    leaves = int(leaf_counts.sum())
    forest = Forest(
        first_point=np.concatenate(([0], sizes.cumsum())),
        first_leaf=np.concatenate(([0], leaf_counts.cumsum())),
        cloud=np.repeat(np.arange(len(sizes)), leaf_counts),
        ids=aligned(leaves, LANES, np.int32),
        tiles=aligned(leaves * dims, LANES, x.dtype),
        span=np.empty((2 * leaves, 2), np.int64),
        axis=np.empty(2 * leaves, np.int64),
        split=np.empty(2 * leaves, x.dtype),
        low=np.empty((2 * leaves, dims), x.dtype),
        high=np.empty((2 * leaves, dims), x.dtype),
    )
    keys = np.empty(len(x), x.dtype)
    share(lambda counter: _build(counter, forest, x, order, keys, k), min(threads, len(sizes)))
    return forest


@helper
def right_child(forest: Forest, node: int) -> int:
    return node + 2 * (forest.span[node + 1, 1] - forest.span[node + 1, 0])


@kernel
def _build(counter: ndarray, forest: Forest, x: ndarray, order: ndarray, keys: ndarray, k: int) -> None:
    while True:
        cloud = claim(counter)
        if cloud >= len(forest.first_leaf) - 1:
            return
        start, stop = forest.first_point[cloud], forest.first_point[cloud + 1]
        first, last = forest.first_leaf[cloud], forest.first_leaf[cloud + 1]
        root = 2 * first
        forest.span[root, 0], forest.span[root, 1], forest.axis[root] = first, last, NO_SPLIT
        has_tree = stop - start > LARGEST_WITHOUT_TREE
        if has_tree:
            _split_nodes(forest, cloud, x, order, keys)
        for leaf in range(first, last):
            for lane in range(LANES):
                position = start + (leaf - first) * LANES + lane
                row = order[position] if position < stop else -1
                forest.ids[leaf, lane] = row
                for d in range(x.shape[1]):
                    forest.tiles[leaf * x.shape[1] + d, lane] = x[row, d] if row >= 0 else np.nan
        if has_tree:
            _fit_boxes(forest, root, 2 * last - 1, k)


@helper
def _split_nodes(forest: Forest, cloud: int, x: ndarray, order: ndarray, keys: ndarray) -> None:
    """Halve every node along its widest axis, parents first."""
    offset = forest.first_point[cloud] - forest.first_leaf[cloud] * LANES
    for node in range(2 * forest.first_leaf[cloud], 2 * forest.first_leaf[cloud + 1] - 1):
        first, last = forest.span[node, 0], forest.span[node, 1]
        if last - first == 1:
            forest.axis[node] = NO_SPLIT
            continue
        middle = (first + last) >> 1
        start, stop = offset + first * LANES, offset + last * LANES
        if stop > forest.first_point[cloud + 1]:
            stop = forest.first_point[cloud + 1]
        axis = _widest_axis(x, order, start, stop)
        for i in range(start, stop):
            keys[np.uint64(i)] = x[np.uint64(order[np.uint64(i)]), np.uint64(axis)]
        _select(keys, order, start, stop, offset + middle * LANES)
        forest.axis[node], forest.split[node] = axis, keys[offset + middle * LANES]
        forest.span[node + 1, 0], forest.span[node + 1, 1] = first, middle
        right = right_child(forest, node)
        forest.span[right, 0], forest.span[right, 1] = middle, last


@helper
def _widest_axis(x: ndarray, order: ndarray, start: int, stop: int) -> int:
    widest, widest_extent = 0, -1.0
    for d in range(x.shape[1]):
        low = high = x[order[stop - 1], d]
        for i in range(AXIS_SAMPLE):
            value = x[np.uint64(order[np.uint64(start + i * (stop - start) // AXIS_SAMPLE)]), d]
            low = value if value < low else low
            high = value if value > high else high
        if high - low > widest_extent:
            widest, widest_extent = d, high - low
    return widest


@helper
def _select(keys: ndarray, order: ndarray, start: int, stop: int, nth: int) -> None:
    """Quickselect on (key, row) pairs. No two are equal, so duplicates cannot make it quadratic."""
    state = stop
    while stop - start > 1:
        state = (state * 48271 + 1) & 0x7FFFFFFF  # pseudo-random pivots, for sorted input
        chosen, end = start + ((state * (stop - start)) >> 31), stop - 1
        pivot, pivot_row = keys[chosen], order[chosen]
        keys[chosen], order[chosen] = keys[end], order[end]
        # Always swapping leaves no branch to mispredict; unsigned indices skip numba's wraparound.
        cut = np.uint64(start)
        for i in range(np.uint64(start), np.uint64(end)):
            key, row = keys[i], order[i]
            keys[i], order[i] = keys[cut], order[cut]
            keys[cut], order[cut] = key, row
            cut += np.uint64((key < pivot) | ((key == pivot) & (row < pivot_row)))
        keys[end], order[end] = keys[cut], order[cut]
        keys[cut], order[cut] = pivot, pivot_row
        rank: Any = np.int64(cut)
        start = rank + 1 if rank <= nth else start
        stop = rank if rank >= nth else stop


@helper
def _fit_boxes(forest: Forest, root: int, end: int, k: int) -> None:
    """Give every node its bounding box.

    Copies of one point fill leaves in the order of their rows, and only the first k + 1 can be
    anyone's neighbour. Later leaves get an empty box, or a heap of copies would take quadratic time.
    """
    low, high, dims = forest.low, forest.high, forest.low.shape[1]
    original, copies = root, 0
    for node in range(root, end):
        if forest.axis[node] != NO_SPLIT:
            continue
        is_point = is_copy = True
        for d in range(dims):
            row = forest.span[node, 0] * dims + d
            least = most = forest.tiles[row, 0]
            for lane in range(LANES):
                value = forest.tiles[row, lane]
                least = value if value < least else least
                most = value if value > most else most
            low[node, d], high[node, d] = least, most
            is_point &= least == most
            is_copy &= copies > 0 and least == low[original, d]
        if is_point and not is_copy:
            original, copies = node, 0
        if is_point and copies > k:
            for d in range(dims):
                low[node, d], high[node, d] = np.inf, -np.inf
        copies += LANES * is_point
    for node in range(end - 1, root - 1, -1):
        if forest.axis[node] != NO_SPLIT:
            left, right = node + 1, right_child(forest, node)
            for d in range(dims):
                low[node, d] = low[left, d] if low[left, d] < low[right, d] else low[right, d]
                high[node, d] = high[left, d] if high[left, d] > high[right, d] else high[right, d]
