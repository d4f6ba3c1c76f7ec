"""SAC-Lagrangian: the best policy whose mean `info["cost"]` for each step stays under a limit."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from lightning_sac import SAC, Batch, DataSpec, Update
from lightning_sac.algorithm import polyak_update
from lightning_sac.networks import Agent, Critic, target_copy


class Lagrangian(SAC):
    """Train it with `extras=["cost"]`. costly_pendulum.py does."""

    def __init__(self, cost_limit: float = 0.1, multiplier_lr: float = 0.003, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.save_hyperparameters()

    def build_agent(self, spec: DataSpec) -> Agent:
        agent = super().build_agent(spec)
        plain = {"num_critics": 1, "bins": None, "norm": "none", "unit_norm": False}
        self.cost_critic = Critic(agent.width, spec.action_size, plain)  # The critics' optimizer trains it.
        self.cost_target = target_copy(self.cost_critic)
        self.log_multiplier = torch.nn.Parameter(torch.tensor(-3.0))
        return agent

    def actor_parameters(self) -> Iterator[Tensor]:
        yield from (*super().actor_parameters(), self.log_multiplier)

    def configure_optimizers(self) -> list[torch.optim.Optimizer]:
        third = torch.optim.Adam([self.log_multiplier], lr=self.hparams.multiplier_lr)
        return [*super().configure_optimizers(), third]

    def critic_losses(self, batch: Batch, update: Update) -> dict[str, Tensor]:
        next_cost = self.cost_target(update.next_features, update.next_action)[0, :, 0]
        target = batch.summed_extras["cost"] + update.bootstrap * next_cost
        error = self.cost_critic(update.features, update.action)[0, :, 0] - target
        return super().critic_losses(batch, update) | {"cost_critic_loss": error.square().mean()}

    def actor_losses(self, batch: Batch, update: Update) -> dict[str, Tensor]:
        # The discounted sum of costs, as a mean for each step.
        cost = self.cost_critic(update.features, update.policy_action).mean() * (1 - self.settings.discount)
        update.log("cost", cost)
        update.log("multiplier", self.log_multiplier.exp())
        return super().actor_losses(batch, update) | {
            "cost_loss": self.log_multiplier.exp().detach() * cost,
            "multiplier_loss": self.log_multiplier * (self.hparams.cost_limit - cost.detach()),
        }

    def update_targets(self) -> None:
        super().update_targets()
        polyak_update(self.cost_critic, self.cost_target, self.settings.critic.tau)
        self.log_multiplier.data.clamp_(-3, 1)  # Unbounded, it overshoots while the cost critic lags behind.
