"""The update as module.py writes it, by plain autograd."""

from collections.abc import Callable, Iterable

import numpy as np
import torch
from torch import Tensor

from lightning_sac.algorithm.update import Draws, Losses, Phase, Update
from lightning_sac.core.batch import Batch
from lightning_sac.core.observations import Arrays
from lightning_sac.errors import require
from lightning_sac.training.optimization import OptimizerStep
from lightning_sac.training.protocols import Metrics

Algorithm = Callable[[Batch, Update], None]
Descend = Callable[[Phase, Losses], Tensor]


class Eager:
    """The other backends extend it."""

    name = "eager"

    def __init__(self, step: OptimizerStep, descend: Descend | None = None) -> None:
        self.step, self.model, self.descend = step, step.model, descend or step
        self.algorithm = self.model.update_networks

    def update(self, batch: Batch, draws: Draws) -> Metrics:
        """One update. It waits for the device only if the networks do, as those for point clouds."""
        self.step.begin_update()
        return self.compute(Update, self.algorithm, batch, draws)

    def compute(self, kind: type[Update], algorithm: Algorithm, batch: Batch, draws: Draws) -> Metrics:
        update = kind(self.model.agent, batch, self.model.settings.discount, draws, self.descend)
        algorithm(batch, update)
        return self.metrics_of(update)

    def metrics_of(self, update: Update) -> Metrics:
        metrics = update.metrics | ({"q": update.q.detach()} if hasattr(update, "q") else {})
        if self.model.data_source.wants_td_errors:
            require(
                hasattr(update, "target"), "The sampler needs TD errors, so the update must set its target."
            )
            metrics["td_error"] = update.td_error()
        return metrics

    def explore(self, observation: Arrays, noise: np.ndarray) -> np.ndarray:
        return self.model.agent.act(observation, torch.as_tensor(noise))

    def close(self) -> None:
        """Let go of CUDA graphs. NCCL cannot shut down while one holds its collectives."""

    def addresses(self, tensors: Iterable[Tensor]) -> list[int]:
        """They change if a callback gives a weight new memory, or loads or clears an optimizer's state."""
        states = [state for optimizer in self.step.optimizers for state in optimizer.state.values()]
        return [*map(Tensor.data_ptr, tensors), *[v.data_ptr() for state in states for v in state.values()]]
