"""The search. The 16 points of a leaf look for their neighbours together, one in each lane.

1. `_walk` visits the tree in the input's precision. It tracks only the k + 1 smallest distances
   of each lane, with no indices and so no branches, and logs every point that came within reach.
2. `_shortlist` keeps the logged points within the final reach, which allows for rounding: usually
   just the lane's point and its k neighbours.
3. `_rank` measures those again in float64 and orders them by (distance, row).
"""

from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from lightning_sac.core.jit import helper
from lightning_sac.knn.cpu.forest import NO_SPLIT, Forest, right_child
from lightning_sac.knn.cpu.runtime import aligned, claim, kernel
from lightning_sac.knn.cpu.simd import (
    LANES,
    add_square,
    bits,
    count_bits,
    gather,
    load,
    lowest_bit,
    maximum,
    minimum,
    splat,
    store,
    where,
    widen,
)

NOBODY = 2**31 - 1  # sorts after every row
LEAVES_PER_TASK = 8

Vector = Any  # exists only inside compiled code


class Search(NamedTuple):
    """What to search for, and where the results go."""

    x: ndarray  # [N, D] the points
    neighbours: ndarray  # [N, loop + k] or wider
    sq_distance: ndarray  # the same, or empty with `by_row`
    k: int  # neighbours besides the point itself
    loop: int  # 1 to put the point itself in the first column
    by_row: bool  # order neighbours by row and leave the distances out
    sq_radius: float
    scale: float  # a rounded squared distance d may truly rank as far out as d * scale + slack
    slack: float


class Scratch(NamedTuple):
    """One thread's working memory. Rows sized for the worst case are mostly never touched."""

    stack: ndarray  # nodes yet to visit
    nearest: ndarray  # [k + 1, LANES] the smallest rounded distances, ascending
    log_distance: ndarray  # [points, LANES]
    log_row: ndarray  # [points]
    listed: ndarray  # [points, LANES] each lane's shortlist
    length: ndarray  # [1, LANES] and its length
    distance: ndarray  # [k + 1, LANES] the result
    row: ndarray  # [k + 1, LANES]


def make_scratch(largest_cloud: int, k: int, dtype: np.dtype) -> Scratch:
    """Allocate working memory for one thread."""
    points = largest_cloud + LANES
    return Scratch(
        stack=np.empty(64, np.int64),
        nearest=aligned(k + 1, LANES, dtype),
        log_distance=aligned(points, LANES, dtype),
        log_row=np.empty(points, np.int32),
        listed=aligned(points, LANES, np.int32),
        length=aligned(1, LANES, np.int32),
        distance=aligned(k + 1, LANES, np.float64),
        row=aligned(k + 1, LANES, np.int32),
    )


@kernel
def query(counter: ndarray, forest: Forest, search: Search, scratch: Scratch) -> None:
    """Fill the rows of the results for every leaf that this thread claims."""
    while True:
        first = claim(counter) * LEAVES_PER_TASK
        for leaf in range(first, first + LEAVES_PER_TASK):
            if leaf >= len(forest.ids):
                return
            logged, reach = _walk(forest, leaf, search, scratch)
            longest = _shortlist(scratch, logged, reach)
            found = _rank(forest, leaf, longest, search, scratch)
            if search.by_row:
                _sort_rows(scratch.row, found)
            _write(forest.ids, leaf, found, search, scratch)


@helper
def _walk(forest: Forest, leaf: int, search: Search, scratch: Scratch) -> tuple[int, Vector]:
    """Log the candidates of one leaf; return their number and each lane's final squared reach."""
    tiles, stack, nearest = forest.tiles, scratch.stack, scratch.nearest
    dims = forest.low.shape[1]
    # In many dimensions a small box seldom rules anything out, and testing it is not free.
    scanned_leaves = 1 if dims <= 8 else 4
    scale, slack = splat(search.scale, tiles), splat(search.slack, tiles)
    is_padding = load(forest.ids, leaf) < splat(0, forest.ids)
    reach = where(is_padding, splat(-1, tiles), splat(search.sq_radius, tiles) * scale + slack)
    for slot in range(search.k + 1):
        store(nearest, slot, splat(np.inf, tiles))

    root = stack[0] = 2 * forest.first_leaf[forest.cloud[leaf]]
    depth = 1
    logged: Any = np.int64(0)  # a literal 0 would compile the helpers a second time
    while depth:
        depth -= 1
        node = stack[depth]
        if node != root and not bits(_box_distance(forest, leaf, node) <= reach):
            continue
        axis, first, last = forest.axis[node], forest.span[node, 0], forest.span[node, 1]
        if axis != NO_SPLIT and last - first > scanned_leaves:
            on_left = load(tiles, leaf * dims + axis) < splat(forest.split[node], tiles)
            left_first = 2 * count_bits(bits(on_left)) + count_bits(bits(is_padding)) > LANES
            stack[depth + left_first] = node + 1
            stack[depth + 1 - left_first] = right_child(forest, node)
            depth += 2
            continue
        for other in range(first, last):
            before = logged
            logged = _log_leaf(forest, leaf, other, reach, scratch, logged)
            _keep_smallest(nearest, scratch.log_distance, before, logged)
            reach = minimum(load(nearest, search.k) * scale + slack, reach)
    return logged, reach


@helper
def _box_distance(forest: Forest, leaf: int, node: int) -> Vector:
    dims = forest.low.shape[1]
    total = splat(0, forest.tiles)
    for d in range(dims):
        point = load(forest.tiles, leaf * dims + d)
        low = splat(forest.low[np.uint64(node), d], point)
        high = splat(forest.high[np.uint64(node), d], point)
        total = add_square(total, point - maximum(minimum(point, high), low))
    return total


@helper
def _log_leaf(forest: Forest, leaf: int, other: int, reach: Vector, scratch: Scratch, logged: int) -> int:
    """Log the points of `other` that some lane can reach. NaN padding is within nobody's reach."""
    tiles, dims = forest.tiles, forest.low.shape[1]
    for lane in range(0, LANES, 4):  # four independent sums hide the latency of each
        a = b = c = e = splat(0, tiles)
        for d in range(dims):
            point, row = load(tiles, leaf * dims + d), np.uint64(other * dims + d)
            a = add_square(a, point - splat(tiles[row, lane], tiles))
            b = add_square(b, point - splat(tiles[row, lane + 1], tiles))
            c = add_square(c, point - splat(tiles[row, lane + 2], tiles))
            e = add_square(e, point - splat(tiles[row, lane + 3], tiles))
        logged = _log(scratch, logged, a, forest.ids[other, lane], reach)
        logged = _log(scratch, logged, b, forest.ids[other, lane + 1], reach)
        logged = _log(scratch, logged, c, forest.ids[other, lane + 2], reach)
        logged = _log(scratch, logged, e, forest.ids[other, lane + 3], reach)
    return logged


@helper
def _log(scratch: Scratch, logged: int, distance: Vector, row: int, reach: Vector) -> int:
    # Writing always and advancing sometimes is cheaper than a branch that cannot be predicted.
    store(scratch.log_distance, logged, distance)
    scratch.log_row[np.uint64(logged)] = row
    return logged + (bits(distance <= reach) != 0)


@helper
def _keep_smallest(nearest: ndarray, log: ndarray, start: int, stop: int) -> None:
    """Insert `log[start:stop]` into the sorted lanes of `nearest`, two entries to a sweep."""
    store(log, stop, splat(np.inf, log))
    slots = stop if stop < len(nearest) else len(nearest)
    for entry in range(start, stop, 2):
        a, b = load(log, entry), load(log, entry + 1)
        small, large = minimum(a, b), maximum(a, b)
        previous = earlier = splat(0, log)
        for slot in range(slots):
            held = load(nearest, slot)
            moved = minimum(maximum(previous, small), maximum(earlier, large))
            store(nearest, slot, minimum(moved, held))
            previous, earlier = held, previous


@helper
def _shortlist(scratch: Scratch, logged: int, reach: Vector) -> int:
    """Hand each logged point to the lanes that still reach it; return the longest list's length."""
    count = scratch.length
    store(count, 0, splat(0, count))
    for entry in range(logged):
        lanes, row = bits(load(scratch.log_distance, entry) <= reach), scratch.log_row[entry]
        while lanes:
            lane = lowest_bit(lanes)
            lanes &= lanes - 1
            scratch.listed[np.uint64(count[0, lane]), lane] = row
            count[0, lane] += 1
    longest = 0
    for lane in range(LANES):
        longest = count[0, lane] if count[0, lane] > longest else longest
    return longest


@helper
def _rank(forest: Forest, leaf: int, longest: int, search: Search, scratch: Scratch) -> int:
    """Insertion-sort the shortlists by exact (distance, row); return how many slots are filled."""
    x, distances, rows = search.x, scratch.distance, scratch.row
    centre = maximum(load(forest.ids, leaf), splat(0, rows))  # padding lanes must read somewhere
    found = 0
    for entry in range(longest):
        row = where(splat(entry, centre) < load(scratch.length, 0), load(scratch.listed, entry), centre)
        distance = splat(0, distances)
        for d in range(x.shape[1]):
            difference = widen(gather(x, row, d)) - widen(load(forest.tiles, leaf * x.shape[1] + d))
            distance = distance + difference * difference
        counts = (row != centre) & (distance <= splat(search.sq_radius, distance))
        distance = where(counts, distance, splat(np.inf, distance))
        row = where(counts, row, splat(NOBODY, row))
        for slot in range(found):
            held, held_row = load(distances, slot), load(rows, slot)
            wins = (distance < held) | ((distance == held) & (row < held_row))
            store(distances, slot, minimum(distance, held))
            store(rows, slot, where(wins, row, held_row))
            distance, row = maximum(distance, held), where(wins, held_row, row)
        store(distances, found, distance)
        store(rows, found, row)
        found += found < search.k
    return found


@helper
def _sort_rows(rows: ndarray, found: int) -> None:
    for entry in range(1, found):
        row = load(rows, entry)
        for slot in range(entry):
            held = load(rows, slot)
            store(rows, slot, minimum(row, held))
            row = maximum(row, held)
        store(rows, entry, row)


@helper
def _write(ids: ndarray, leaf: int, found: int, search: Search, scratch: Scratch) -> None:
    index, sq_distance = search.neighbours, search.sq_distance
    for lane in range(LANES):
        centre = ids[leaf, lane]
        if centre < 0:
            return
        index[centre, 0] = centre  # overwritten below unless `loop` is set
        for slot in range(index.shape[1] - search.loop):
            row = scratch.row[slot, lane] if slot < found else NOBODY
            index[centre, np.uint64(slot + search.loop)] = -1 if row == NOBODY else row
        if not search.by_row:
            sq_distance[centre, 0] = 0
            for slot in range(index.shape[1] - search.loop):
                column = np.uint64(slot + search.loop)
                missing = index[centre, column] < 0
                sq_distance[centre, column] = -1 if missing else scratch.distance[slot, lane]
