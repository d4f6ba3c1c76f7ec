"""Truncated Quantile Critics (Kuznetsov et al., 2020): a critic head, and a subclass that uses it."""

import sys
from dataclasses import replace
from typing import Any

import lightning
import torch
from torch import Tensor

from lightning_sac import SAC, DataSpec, ReplayDataModule, losses
from lightning_sac.networks import Agent, CriticHead


class QuantileHead(CriticHead):
    """Each critic predicts quantiles of the return. The target pools them and drops the highest."""

    def __init__(self, quantiles: int, dropped: int) -> None:
        super().__init__()
        self.size, self.dropped = quantiles, dropped

    def value(self, prediction: Tensor) -> Tensor:
        return prediction.mean(-1)

    def target(self, next_prediction: Tensor, reward: Tensor, bootstrap: Tensor, bonus: Tensor) -> Tensor:
        pooled = next_prediction.transpose(0, 1).flatten(1).sort(dim=1).values
        kept = pooled[:, : len(next_prediction) * (self.size - self.dropped)]
        return reward[:, None] + bootstrap[:, None] * (kept + bonus[:, None])

    def loss(self, prediction: Tensor, target: Tensor, weight: Tensor | None = None) -> Tensor:
        error = target[:, None, :] - prediction[..., None]  # [critics, batch, quantiles, kept]
        levels = (torch.arange(self.size, device=error.device)[:, None] + 0.5) / self.size
        huber = torch.nn.functional.huber_loss(error, torch.zeros_like(error), reduction="none")
        return losses.ensemble_loss(((levels - (error < 0).float()).abs() * huber).mean((2, 3)), weight)


class TQC(SAC):
    def __init__(self, quantiles: int = 25, dropped: int = 2, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.save_hyperparameters()
        self.settings = replace(self.settings, critic=replace(self.settings.critic, target_subset=None))

    def build_agent(self, spec: DataSpec) -> Agent:
        head = QuantileHead(self.hparams.quantiles, self.hparams.dropped)
        return Agent(spec, self.settings, critic_head=head)


def main(steps: int = 8000, seed: int = 0) -> dict[str, float]:
    lightning.seed_everything(seed)
    model, data = TQC(actor={"q_reduction": "mean"}), ReplayDataModule(env="Pendulum-v1")
    trainer = lightning.Trainer(max_steps=steps)
    trainer.fit(model, datamodule=data)
    return trainer.test(model, datamodule=data)[0]


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
