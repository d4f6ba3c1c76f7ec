"""Drop-in replacements for torch_geometric's `knn_graph` and `KNNGraph`, with its defaults.

Here row 0 of an edge index is the neighbour and row 1 the centre, as message-passing layers expect.
"""

from dataclasses import dataclass

from torch import Tensor
from torch_geometric import transforms
from torch_geometric.data import Data
from torch_geometric.utils import to_undirected

from lightning_sac.errors import UsageError
from lightning_sac.knn import search

__all__ = ["KNNGraph", "knn_graph"]


def knn_graph(
    x: Tensor,
    k: int,
    batch: Tensor | None = None,
    loop: bool = False,
    flow: str = "source_to_target",
    cosine: bool = False,
    num_workers: int = 1,
    batch_size: int | None = None,
    *,
    max_radius: float | None = None,
) -> Tensor:
    """`lightning_sac.knn.knn_graph` with the signature of `torch_geometric.nn.knn_graph`.

    `x` may also be `[N]`. `num_workers` and `batch_size` are accepted and not needed: threads follow
    `torch.get_num_threads()`.
    """
    if isinstance(x, Tensor) and x.dim() == 1:
        x = x[:, None]
    return search.knn_graph(x, k, batch, loop, flow, cosine, max_radius)


@dataclass(eq=False)
class KNNGraph(transforms.KNNGraph):
    """Replace a graph's edges by the kNN graph of `data.pos`, like torch_geometric's transform.

    `force_undirected` adds the reverse of every edge. The other arguments are those of `knn_graph`.
    """

    k: int = 6
    loop: bool = False
    force_undirected: bool = False
    flow: str = "source_to_target"
    cosine: bool = False
    num_workers: int = 1
    max_radius: float | None = None

    def forward(self, data: Data) -> Data:
        """Set `edge_index`, and drop `edge_attr`, which belonged to the old edges."""
        if data.pos is None:
            raise UsageError("KNNGraph needs coordinates: set data.pos.")
        edges = knn_graph(
            data.pos, self.k, data.batch, self.loop, self.flow, self.cosine, max_radius=self.max_radius
        )
        data.edge_index = to_undirected(edges, num_nodes=len(data.pos)) if self.force_undirected else edges
        data.edge_attr = None
        return data
