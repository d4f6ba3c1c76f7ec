"""A residual network of your own in the actor and the critics, with AdamW and a cosine schedule."""

import sys
from typing import Any

import lightning
import torch
from torch import Tensor, nn

from lightning_sac import SAC, ReplayDataModule


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int, width: int = 64) -> None:
        super().__init__()
        self.first = nn.Linear(inputs, width)
        self.block = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.ReLU(), nn.Linear(2 * width, width)
        )
        self.last = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, outputs))

    def forward(self, x: Tensor) -> Tensor:
        x = self.first(x)
        return self.last(x + self.block(x))


class CosineSAC(SAC):
    def __init__(self, decay_updates: int = 8000, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.save_hyperparameters()

    def configure_optimizers(self) -> Any:
        optimizers, updates = super().configure_optimizers(), self.hparams.decay_updates
        cosines = [torch.optim.lr_scheduler.CosineAnnealingLR(each, updates) for each in optimizers]
        return optimizers, [{"scheduler": cosine, "interval": "step"} for cosine in cosines]


def main(steps: int = 8000, seed: int = 0) -> dict[str, float]:
    lightning.seed_everything(seed)
    adamw = {"class_path": torch.optim.AdamW, "init_args": {"weight_decay": 0.01}}
    network = {"class_path": Residual, "init_args": {"width": 64}, "optimizer": adamw}
    model, data = CosineSAC(steps, actor=network, critic=network), ReplayDataModule(env="Pendulum-v1")
    trainer = lightning.Trainer(max_steps=steps)
    trainer.fit(model, datamodule=data)
    return trainer.test(model, datamodule=data)[0]


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
