"""The encoder of a point set as a kNN graph. The `GraphEncoder` callback puts it into a model."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lightning_sac.core.batch import Observation
from lightning_sac.core.spec import Feature
from lightning_sac.errors import require
from lightning_sac.extensions.points.networks.graph_layer import EDGE_CONV, GraphLayer
from lightning_sac.extensions.points.networks.pooled import CHANNELS, CloudEncoder
from lightning_sac.knn import knn, knn_padded


class GraphNetwork(CloudEncoder):
    """Message passing among nearest neighbours, then pooling. `GraphEncoder` documents the arguments.

    `class_path` and `init_args` are those of its `layer`.
    """

    def __init__(
        self,
        features: dict[str, Feature],
        k: int = 8,
        max_radius: float | None = None,
        channels: Sequence[int] = CHANNELS,
        coordinates: Sequence[int] | None = None,
        dynamic: bool = False,
        class_path: str = EDGE_CONV,
        init_args: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(features, channels, coordinates)
        require(self.coordinates, "coordinates must name at least one column. Leave it out to use all.")
        require(
            len(channels) > 1 or not dynamic,
            "dynamic finds new neighbours between layers, so channels needs at least two widths.",
        )
        self.k, self.max_radius, self.dynamic = k, max_radius, dynamic
        self.layers, inputs = nn.ModuleList(), self.width
        for width in channels:
            layer = GraphLayer(class_path, init_args or {}, inputs, width, len(self.coordinates))
            self.layers.append(layer)
            inputs = layer.outputs

    def prepare(self, observation: Observation) -> Observation:
        """Adds the graph. It comes from unscaled coordinates, so `max_radius` is in their units."""
        entries = super().prepare(observation)
        position, mask = entries[self.entry("points")][..., self.coordinates], entries[self.entry("mask")]
        return entries | {self.entry("neighbours"): find_neighbours(position, mask, self.k, self.max_radius)}

    def transform(self, x: Tensor, observation: Observation) -> Tensor:
        mask, neighbours = observation[self.entry("mask")], observation[self.entry("neighbours")]
        position = x[..., self.coordinates]
        for depth, layer in enumerate(self.layers):
            if self.dynamic and depth:
                neighbours = find_neighbours(x.detach(), mask, self.k)
            x = layer(x, position, mask, neighbours)
        return x


def find_neighbours(x: Tensor, mask: Tensor, k: int, max_radius: float | None = None) -> Tensor:
    """`[B, P, 1 + k]` places within each cloud: the point itself, then its neighbours, then -1.

    The padding must come last. It gets only -1. The loop keeps an isolated point's own features alive.
    """
    if torch.compiler.is_exporting() or torch.jit.is_tracing():
        return knn_padded(x, k + 1, mask, loop=True, max_radius=max_radius)[0]
    clouds, size = mask.shape
    # Each padding row counts as a cloud of its own, so no shape depends on the data.
    begins = ~mask | (torch.arange(size, device=x.device) == 0)
    index, _ = knn(x.flatten(0, 1), k + 1, begins.flatten().cumsum(0), loop=True, max_radius=max_radius)
    first = torch.arange(clouds, device=x.device)[:, None, None] * size
    return (index.view(clouds, size, k + 1) - first).clamp(min=-1).masked_fill(~mask[..., None], -1)
