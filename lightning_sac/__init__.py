"""Soft Actor-Critic for PyTorch Lightning."""

from typing import TYPE_CHECKING

from lightning_sac.core.lazy import lazy_exports

if TYPE_CHECKING:
    from lightning_sac import losses, presets
    from lightning_sac.algorithm import LossTerm, Update
    from lightning_sac.core.batch import Batch
    from lightning_sac.core.spec import DataSpec
    from lightning_sac.data import BatchTransform, Sampler
    from lightning_sac.data.indices import (
        create_dataloader_from_indices,
        load_client_indices,
        load_public_indices,
    )
    from lightning_sac.data.replay.buffer import ReplayBuffer
    from lightning_sac.datamodule import ReplayDataModule
    from lightning_sac.errors import TrainingError, UsageError
    from lightning_sac.extensions.points.callbacks.graph import GraphEncoder
    from lightning_sac.knn import knn_graph
    from lightning_sac.module import SAC
    from lightning_sac.policy import Policy
    from lightning_sac.ranking import rank

__version__ = "0.1.0"
__all__ = [
    "SAC",
    "Batch",
    "BatchTransform",
    "DataSpec",
    "GraphEncoder",
    "LossTerm",
    "Policy",
    "ReplayBuffer",
    "ReplayDataModule",
    "Sampler",
    "TrainingError",
    "Update",
    "UsageError",
    "create_dataloader_from_indices",
    "knn_graph",
    "load_client_indices",
    "load_public_indices",
    "losses",
    "presets",
    "rank",
]

# Names resolve on first use, so that running a policy or reading a data set does not import Lightning.
__getattr__, __dir__ = lazy_exports(
    __name__,
    {
        "SAC": ".module",
        "Batch": ".core.batch",
        "BatchTransform": ".data",
        "DataSpec": ".core.spec",
        "LossTerm": ".algorithm",
        "Sampler": ".data",
        "Update": ".algorithm",
        "losses": ".losses",
        "presets": ".presets",
        "rank": ".ranking",
        "GraphEncoder": ".extensions.points.callbacks.graph",
        "Policy": ".policy",
        "ReplayBuffer": ".data.replay.buffer",
        "ReplayDataModule": ".datamodule",
        "TrainingError": ".errors",
        "UsageError": ".errors",
        "create_dataloader_from_indices": ".data.indices",
        "knn_graph": ".knn",
        "load_client_indices": ".data.indices",
        "load_public_indices": ".data.indices",
    },
)
