"""Federated averaging (McMahan et al., 2017), with the proximal term of FedProx (Li et al., 2020)."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor, nn

from lightning_sac.algorithm.regularizers import Proximal
from lightning_sac.core.distributed import DistributedContext
from lightning_sac.training.optimization import PHASES, OptimizerStep, copy_from_flat, flat_copy


class Federation:
    """Ranks that update alone and average all weights, targets and statistics now and then."""

    def __init__(self, model: Any, step: OptimizerStep, ranks: DistributedContext) -> None:
        self.optimizers, self.every, self.ranks = step.optimizers, model.settings.federation.every, ranks
        # Checkpoints hold these in this order: the agent's tensors, then those of a subclass or a loss term.
        parts = nn.ModuleList(model.agent.children())
        tensors = [*parts.parameters(), *parts.buffers(), *model.state_dict(keep_vars=True).values()]
        self._tensors = list(
            dict.fromkeys(t for t in tensors if torch.is_tensor(t) and t.is_floating_point())
        )
        self._last_average = flat_copy(self._tensors)
        values = self._last_average.split([tensor.numel() for tensor in self._tensors])
        anchors = {tensor: part.view_as(tensor) for tensor, part in zip(self._tensors, values, strict=True)}
        for term in model.loss_terms:
            if isinstance(term, Proximal):
                term.anchors = {phase: [(p, anchors[p]) for p in step.parameters(phase)] for phase in PHASES}

    def after_update(self, updates: int) -> None:
        if updates % self.every == 0:
            self.synchronize()

    def synchronize(self) -> None:
        self._last_average.copy_(self._average())
        self._load(self._last_average)

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """The average model for a moment, to evaluate or save it. The round goes on undisturbed."""
        own = flat_copy(self._tensors)
        self._load(self._average())
        try:
            yield
        finally:
            self._load(own)

    def state(self) -> dict[str, Any]:
        """What only this rank has."""
        optimizers = [move_data_to_device(optimizer.state_dict(), "cpu") for optimizer in self.optimizers]
        own, last = flat_copy(self._tensors).cpu(), self._last_average.to("cpu", copy=True)
        return {"weights": own, "last_average": last, "optimizers": optimizers}

    def restore(self, state: dict[str, Any]) -> None:
        own, stored = flat_copy(self._tensors), slice(len(state["weights"]))
        own[stored], self._last_average[stored] = state["weights"], state["last_average"]
        self._load(own)
        for optimizer, saved in zip(self.optimizers, state["optimizers"], strict=False):
            optimizer.load_state_dict(saved)

    def _average(self) -> Tensor:
        # Averaging the changes leaves constants exactly as they are.
        change = flat_copy(self._tensors) - self._last_average
        return self._last_average + self.ranks.mean(change)

    @torch.no_grad()
    def _load(self, flat: Tensor) -> None:
        copy_from_flat(flat, self._tensors)
