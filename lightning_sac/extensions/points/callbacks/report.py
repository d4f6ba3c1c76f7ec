"""Metrics and a picture of a batch of graphs.

Both take coordinates `[B, P, D]`, a mask `[B, P]`, and neighbours `[B, P, k]` padded with -1.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor


def degree_statistics(position: Tensor, mask: Tensor, neighbours: Tensor) -> dict[str, float]:
    """A point's degree counts its neighbours, and its reverse degree the points that chose it."""
    metrics = {"points": mask.sum(1).float().mean()}
    cloud, centre, slot = (neighbours >= 0).nonzero(as_tuple=True)
    chosen = neighbours[cloud, centre, slot]
    if mask.any():
        degree = (neighbours >= 0).sum(2)[mask].float()
        metrics |= {"degree_mean": degree.mean(), "degree_min": degree.min(), "degree_max": degree.max()}
        metrics["isolated"] = (degree == 0).float().mean()
        metrics["reverse_degree_max"] = torch.bincount(cloud * mask.shape[1] + chosen, minlength=1).max()
    if len(chosen):
        metrics["edge_length"] = (position[cloud, centre] - position[cloud, chosen]).norm(dim=1).mean()
    return {name: float(value) for name, value in metrics.items()}


def picture(position: Tensor, mask: Tensor, neighbours: Tensor) -> np.ndarray:
    """The largest cloud along its first two coordinates, as `[H, W, 3]` bytes."""
    from lightning_sac.plots.clouds import draw_graph  # Importing matplotlib takes a while.

    cloud = int(mask.sum(1).argmax())
    real = mask[cloud]  # The padding comes last, so dropping it shifts no index.
    canvas: Any = draw_graph(position[cloud, real].numpy(), neighbours[cloud, real].numpy()).canvas
    canvas.draw()
    return np.array(canvas.buffer_rgba())[..., :3]
