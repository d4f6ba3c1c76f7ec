"""Federated averaging (McMahan et al., 2017), with the proximal term of FedProx (Li et al., 2020)."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lightning_sac.core.distributed import DistributedContext
from lightning_sac.settings import FederationSettings
from lightning_sac.training.optimization import OptimizerStep, copy_from_flat, flat_copy


class Federation:
    """Ranks that update alone and average all weights, targets and statistics now and then."""

    def __init__(
        self,
        model: nn.Module,
        descents: Sequence[OptimizerStep],
        settings: FederationSettings,
        ranks: DistributedContext,
    ) -> None:
        self.descents, self.every, self.ranks = descents, settings.every or 1, ranks
        parts = nn.ModuleList(
            model.children()
        )  # The model's own buffers describe the run, and are not saved.
        self._tensors = [t for t in (*parts.parameters(), *parts.buffers()) if t.is_floating_point()]
        self._last_average = flat_copy(self._tensors)
        if settings.proximal:
            values = self._last_average.split([tensor.numel() for tensor in self._tensors])
            anchors = {id(tensor): part for tensor, part in zip(self._tensors, values, strict=True)}
            for descent in descents:
                descent.pull = settings.proximal, [anchors[id(parameter)] for parameter in descent.parameters]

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
        optimizers = [_on_cpu(descent.optimizer.state_dict()) for descent in self.descents]
        own, last = flat_copy(self._tensors).cpu(), self._last_average.cpu()
        return {"weights": own, "last_average": last, "optimizers": optimizers}

    def restore(self, state: dict[str, Any]) -> None:
        self._load(state["weights"])
        self._last_average.copy_(state["last_average"])
        for descent, saved in zip(self.descents, state["optimizers"], strict=True):
            descent.optimizer.load_state_dict(saved)

    def _average(self) -> Tensor:
        # Averaging the changes leaves constants exactly as they are.
        change = flat_copy(self._tensors) - self._last_average
        return self._last_average + self.ranks.mean(change)

    @torch.no_grad()
    def _load(self, flat: Tensor) -> None:
        copy_from_flat(flat, self._tensors)


def _on_cpu(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _on_cpu(item) for key, item in value.items()}
    return value.cpu() if isinstance(value, Tensor) else value
