"""A flow model of logged actions. `H` counts the steps of a chunk, and `C` the continuous values."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_sac import losses
from lightning_sac.networks.behavior import LEAST_LOG_STD, ResidualNetwork

FLOW_STEPS = 8
NOISE_FREQUENCY = 1000.0
"""States that differ by a hundredth of a deviation get unrelated noise. Rounding still changes it little."""


def noise_of(states: Tensor, size: int) -> Tensor:
    """From normalised states `[B, F]` to values `[B, size]` with mean 0 and variance 1 that look random.

    Drawn noise would not do: a correction is measured from the base's action, so that must be found again.
    """
    # Cubes modulo a prime are spread without a pattern, and are the same on every device.
    spread = ((torch.arange(size, device=states.device) + 11) ** 3 % 1013).to(states.dtype)
    phase = NOISE_FREQUENCY * states.sum(1, keepdim=True) / states.shape[1] ** 0.5
    return 2**0.5 * (phase * (0.5 + spread / 1013) + spread).sin()


class FlowModel(nn.Module):
    """Flow matching (Lipman et al., 2023): a velocity that carries noise to a chunk along a straight line.

    It works on what a linear fit leaves of the chunk. Where actions are positions, that is the motion.
    """

    def __init__(self, features: int, shape: tuple[int, int], width: int, blocks: int) -> None:
        super().__init__()
        self.shape, size = shape, shape[0] * shape[1]
        self.linear, self.log_std = nn.Linear(features, size), nn.Parameter(torch.full((size,), -1.0))
        self.network = ResidualNetwork(features + size + 3, size, width, blocks)
        nn.init.zeros_(self.linear.weight)

    def velocity(self, features: Tensor, x: Tensor, time: Tensor) -> Tensor:
        """`time` is `[B, 1]`, from 0 at the noise to 1 at the chunk."""
        clock = 2 * time - 1, (torch.pi * time).sin(), (2 * torch.pi * time).sin()
        return self.network(torch.cat([features, x, *clock], dim=1))

    def forward(self, features: Tensor, noise: Tensor | None = None) -> Tensor:
        """`[B, H, C]`: the chunk that `noise` `[B, H * C]` flows to. It takes one way, not their mean."""
        mean = self.linear(features)
        x = torch.zeros_like(mean) if noise is None else noise
        for step in range(FLOW_STEPS):
            x = x + self.velocity(features, x, torch.full_like(x[:, :1], step / FLOW_STEPS)) / FLOW_STEPS
        return (mean + self.log_std.exp() * x).reshape(-1, *self.shape)

    def loss(self, features: Tensor, actions: Tensor) -> Tensor:
        mean, chunk = self.linear(features.detach()), actions.flatten(1)
        log_std = self.log_std.clamp(min=LEAST_LOG_STD)
        target = ((chunk - mean) / log_std.exp()).detach()
        noise, time = torch.randn_like(target), torch.rand_like(target[:, :1])
        velocity = self.velocity(features, noise.lerp(target, time), time)
        return F.mse_loss(velocity, target - noise) + losses.beta_nll_loss(mean, log_std, chunk)
