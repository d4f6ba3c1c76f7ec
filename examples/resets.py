"""Periodic resets (Nikishin et al., 2022) as a callback: the networks start afresh and the replay stays."""

import sys

import lightning
import torch

from lightning_sac import SAC, ReplayDataModule
from lightning_sac.networks.init import reset_weights


class Resets(lightning.Callback):
    def __init__(self, every: int = 4000) -> None:
        self.every = every

    def on_train_batch_start(self, trainer: lightning.Trainer, model: SAC, *_: object) -> None:
        if trainer.global_step == 0 or trainer.global_step % self.every:
            return
        with torch.random.fork_rng():
            torch.manual_seed(trainer.global_step)  # So every rank draws the same weights.
            reset_weights(model.agent.actor)
            reset_weights(model.agent.critic)
        model.agent.target_critic.load_state_dict(model.agent.critic.state_dict())
        for optimizer in trainer.optimizers:
            optimizer.state.clear()


def main(steps: int = 8000, seed: int = 0) -> dict[str, float]:
    lightning.seed_everything(seed)
    model, data = SAC(), ReplayDataModule(env="Pendulum-v1")
    trainer = lightning.Trainer(max_steps=steps, callbacks=[Resets(every=steps // 2)])
    trainer.fit(model, datamodule=data)
    return trainer.test(model, datamodule=data)[0]


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
