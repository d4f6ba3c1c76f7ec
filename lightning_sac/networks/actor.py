"""The Gaussian policy."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_sac.networks.mlp import MLP
from lightning_sac.settings import ActorSettings


class Actor(nn.Module):
    """Features `[B, F]` to actions `[B, A]`. The caller brings the noise, and so owns the randomness."""

    def __init__(self, features: int, actions: int, settings: ActorSettings) -> None:
        super().__init__()
        self.settings = settings
        self.mlp = MLP(features, actions if settings.std else 2 * actions, settings)

    def gaussian(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and the log standard deviation, before the squash."""
        output = self.mlp(features)[0]
        if self.settings.std:
            return output, torch.full_like(output, math.log(self.settings.std))
        mean, log_std = output.chunk(2, dim=-1)
        low, high = self.settings.log_std_bounds
        if self.settings.bounds_are_soft:
            return mean, log_std.tanh() * ((high - low) / 2) + (high + low) / 2
        return mean, log_std.clamp(low, high)

    def forward(self, features: Tensor, noise: Tensor | None = None) -> Tensor:
        """The action for standard normal `noise`; without noise, the deterministic one."""
        mean, log_std = self.gaussian(features)
        return self.squashed(mean if noise is None else torch.addcmul(mean, log_std.exp(), noise))

    def squashed(self, action: Tensor) -> Tensor:
        return action.tanh() if self.settings.squash else action

    def sample(self, features: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """An action and its log-probability `[B]`, both differentiable."""
        return self.draw(*self.gaussian(features), noise)

    def draw(self, mean: Tensor, log_std: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """`sample`, from the result of `gaussian`."""
        action = torch.addcmul(mean, log_std.exp(), noise)
        log_prob = -0.5 * (noise.square() + math.log(2 * math.pi)) - log_std
        if self.settings.squash:
            # log(1 - tanh(u)^2), in a form that stays finite when tanh saturates.
            log_prob = log_prob - 2 * (math.log(2) - action - F.softplus(-2 * action))
            action = action.tanh()
        return action, log_prob.sum(-1)
