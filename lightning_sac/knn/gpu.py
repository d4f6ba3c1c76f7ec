"""The GPU backend: brute force in Triton, with distances held in registers only.

A program takes a block of points and streams their clouds past them in tiles. As on the CPU, the
input's precision rules most candidates out and only the rest are measured in float64, which many
GPUs run slowly.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lightning_sac.knn import plain
from lightning_sac.knn.checks import refuse_non_finite
from lightning_sac.knn.metric import rounding_margin

LARGEST_K = 1024  # more neighbours do not fit in registers; the plain path takes over


def search(x: Tensor, k: int, batch: Tensor | None, loop: bool, sq_radius: float) -> tuple[Tensor, Tensor]:
    """Neighbour indices and squared distances `[N, k]`, nearest first."""
    if k > LARGEST_K:
        return plain.search(x, k, batch, loop, sq_radius)
    refuse_non_finite(x)
    order, starts, stops = plain.group(x, batch)
    axes = x[order].T.contiguous()  # [D, N]: the points of a tile are adjacent in memory
    # Triton would round float arguments to float32.
    limits = torch.tensor([sq_radius, *rounding_margin(x)], dtype=torch.float64, device=x.device)
    found = torch.empty(len(x), k, dtype=torch.int32, device=x.device)
    rank = torch.empty(len(x), k, dtype=torch.float64, device=x.device)
    options = launch_options(k)
    with torch.cuda.device_of(x):  # Triton launches on the current device, not on the tensors'
        nearest_kernel[(triton.cdiv(len(x), options["BLOCK"]),)](
            axes, starts, stops, limits, found, rank, len(x), x.shape[1], k, int(loop), **options
        )

    found, by_index = found.sort()
    rank, by_rank = rank.gather(1, by_index).sort(stable=True)
    found = found.gather(1, by_rank).long()
    missing = found >= len(x)
    index = order[found.masked_fill(missing, 0)].masked_fill(missing, -1)
    sq_distance = rank.clamp(min=0).masked_fill(missing, -1).to(x.dtype)
    restore = order.argsort()
    return index[restore], sq_distance[restore]


def launch_options(k: int) -> dict[str, int]:
    """Block sizes that keep a program's best lists small enough for its registers."""
    slots = max(16, triton.next_power_of_2(k))
    # Fused multiply-adds would round float64 distances differently from the other backends.
    return {"BLOCK": max(1, min(32, 1024 // slots)), "TILE": 64, "SLOTS": slots, "enable_fp_fusion": False}


@triton.jit(do_not_specialize=["points", "dims", "k", "loop"])
def nearest_kernel(
    axes: tl.tensor,
    starts: tl.tensor,
    stops: tl.tensor,
    limits: tl.tensor,
    found: tl.tensor,
    rank: tl.tensor,
    points: tl.tensor,
    dims: tl.tensor,
    k: tl.tensor,
    loop: tl.tensor,
    BLOCK: tl.constexpr,
    TILE: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    """Write each point's k best candidates, unordered. An index of `points` or more means none."""
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    is_real = rows < points
    start = tl.load(starts + rows, is_real, points).to(tl.int32)
    stop = tl.load(stops + rows, is_real, 0).to(tl.int32)
    rows = tl.minimum(rows, points - 1)
    sq_radius, scale, slack = tl.load(limits), tl.load(limits + 1), tl.load(limits + 2)
    rough_dtype: tl.constexpr = axes.dtype.element_ty

    # Empty slots rank last and have distinct indices, so an index names one slot. Those past k
    # rank first, so they are never replaced.
    slots = tl.arange(0, SLOTS)[None, :]
    best = tl.where(slots < k, tl.full((BLOCK, SLOTS), float("inf"), tl.float64), -2.0)
    best_index = tl.zeros((BLOCK, SLOTS), tl.int32) + points + slots
    worst = tl.max(best, 1)

    first, last = tl.min(start), tl.max(stop)
    while first < last:
        columns = first + tl.arange(0, TILE)
        others = tl.minimum(columns, points - 1)[None, :]
        rough = _distances(tl.zeros((BLOCK, TILE), rough_dtype), axes, rows[:, None], others, points, dims)
        is_open = (columns[None, :] >= start[:, None]) & (columns[None, :] < stop[:, None])
        is_open &= (columns[None, :] != rows[:, None]) | (loop != 0)
        is_open &= rough <= _reach(worst, sq_radius, scale, slack).to(rough_dtype)[:, None]

        # Each round offers every row the nearest of its open candidates.
        while tl.max(is_open.to(tl.int32)) > 0:
            least = tl.min(tl.where(is_open, rough, float("inf")), 1)
            pick = tl.min(tl.where(is_open & (rough == least[:, None]), columns[None, :], points), 1)
            picked = tl.minimum(pick, points - 1)
            exact = _distances(tl.zeros((BLOCK,), tl.float64), axes, rows, picked, points, dims)
            exact = tl.where(pick == rows, -1.0, exact)  # itself comes before its duplicates
            worst_index = tl.max(tl.where(best == worst[:, None], best_index, -1), 1)
            wins = (exact < worst) | ((exact == worst) & (pick < worst_index))
            wins &= (pick < points) & (exact <= sq_radius)
            replaced = wins[:, None] & (best_index == worst_index[:, None])
            best = tl.where(replaced, exact[:, None], best)
            best_index = tl.where(replaced, pick[:, None], best_index)
            worst = tl.max(best, 1)
            is_open &= columns[None, :] != pick[:, None]
            is_open &= rough <= _reach(worst, sq_radius, scale, slack).to(rough_dtype)[:, None]
        first += TILE

    offsets, is_kept = rows[:, None].to(tl.int64) * k + slots, is_real[:, None] & (slots < k)
    tl.store(found + offsets, best_index, is_kept)
    tl.store(rank + offsets, best, is_kept)


@triton.jit
def _reach(worst: tl.tensor, sq_radius: tl.tensor, scale: tl.tensor, slack: tl.tensor) -> tl.tensor:
    return tl.maximum(tl.minimum(worst, sq_radius), 0.0) * scale + slack


@triton.jit
def _distances(
    total: tl.tensor, axis: tl.tensor, rows: tl.tensor, others: tl.tensor, points: tl.tensor, dims: tl.tensor
) -> tl.tensor:
    """The squared distances of two sets of points that broadcast to the zeros in `total`, in its dtype."""
    for _ in range(dims):
        difference = tl.load(axis + rows).to(total.dtype) - tl.load(axis + others).to(total.dtype)
        if total.dtype == tl.float64:  # Fusing would round differently from the other backends.
            total += difference * difference
        else:
            total = tl.fma(difference, difference, total)
        axis += points
    return total
