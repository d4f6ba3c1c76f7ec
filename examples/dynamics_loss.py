"""An auxiliary loss: the encoder's features must also predict the next state and the reward."""

import sys

import lightning
import torch
from torch import Tensor

from lightning_sac import SAC, Batch, LossTerm, ReplayDataModule, Update
from lightning_sac.networks import MLP, Agent


class Dynamics(LossTerm):
    def __init__(self, weight: float = 1.0, key: str = "observation") -> None:
        super().__init__()
        self.weight, self.key = weight, key

    def setup(self, agent: Agent) -> None:
        inputs, outputs = agent.width + agent.spec.action_size, agent.spec.observations[self.key].size + 1
        self.model = MLP(inputs, outputs, hidden=[64], norm="none", unit_norm=False)

    def critic_losses(self, batch: Batch, update: Update) -> dict[str, Tensor]:
        prediction = self.model(torch.cat([update.features, update.action], dim=1))
        outcome = torch.cat([update.next_observation[self.key].flatten(1), update.reward[:, None]], dim=1)
        return {"dynamics_loss": self.weight * (prediction - outcome).square().mean()}


def main(steps: int = 8000, seed: int = 0) -> dict[str, float]:
    lightning.seed_everything(seed)
    # States usually go straight to the critics. With an encoder, this loss has features to shape.
    model = SAC(losses=[Dynamics(weight=0.5)], encoder={"encode_states": True}, n_step=1)
    data, trainer = ReplayDataModule(env="Pendulum-v1"), lightning.Trainer(max_steps=steps)
    trainer.fit(model, datamodule=data)
    return trainer.test(model, datamodule=data)[0]


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
