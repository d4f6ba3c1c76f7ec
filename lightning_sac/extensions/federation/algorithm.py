"""The loss that keeps a rank near the last average."""

import torch
from torch import Tensor

from lightning_sac.algorithm.terms import LossTerm
from lightning_sac.algorithm.update import Losses, Phase, Update
from lightning_sac.core.batch import Batch


class Proximal(LossTerm):
    """FedProx's `weight / 2 * |parameters - anchors|^2` (Li et al., 2020).

    Attributes:
        anchors: For each phase, its parameters with their values at the last average of all ranks.
    """

    static = True

    def __init__(self, weight: float) -> None:
        super().__init__()
        self.weight = weight
        self.anchors: dict[Phase, list[tuple[Tensor, Tensor]]] = {}

    def critic_losses(self, batch: Batch, update: Update) -> Losses:
        return {"critic_proximal_loss": self.penalty("critic")}

    def actor_losses(self, batch: Batch, update: Update) -> Losses:
        return {"actor_proximal_loss": self.penalty("actor")}

    def penalty(self, phase: Phase) -> Tensor:
        distances = [(parameter - anchor).square().sum() for parameter, anchor in self.anchors[phase]]
        return self.weight / 2 * torch.stack(distances).sum()
