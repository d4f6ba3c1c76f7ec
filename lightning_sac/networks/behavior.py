"""Models of the policy that made the data. `H` counts steps, and `C` the continuous values of an action."""

import torch.nn.functional as F
from torch import Tensor, nn

from lightning_sac import losses
from lightning_sac.networks.mlp import MLP
from lightning_sac.settings import NetworkSettings

LOG_STD_CENTER, LOG_STD_RANGE = -1.5, 2.0
LEAST_LOG_STD, MOST_LOG_STD = -7.0, 0.5


class BehaviorModel(nn.Module):
    """Features `[B, F]` to the mean and the log deviation `[B, A]` of the data's actions there.

    In the columns of discrete choices, the mean holds logits and the deviation is unused.
    """

    def __init__(self, features: int, actions: int, settings: NetworkSettings) -> None:
        super().__init__()
        self.mlp = MLP(features, 2 * actions, settings)

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        mean, raw = self.mlp(features).chunk(2, dim=-1)
        return mean, raw.tanh() * LOG_STD_RANGE + LOG_STD_CENTER


class ResidualNetwork(nn.Module):
    def __init__(self, inputs: int, outputs: int, width: int, blocks: int) -> None:
        super().__init__()
        self.first, self.last = nn.Linear(inputs, width), nn.Linear(width, outputs)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.SiLU(), nn.Linear(width, width))
            for _ in range(blocks)
        )
        nn.init.zeros_(self.last.weight)
        nn.init.zeros_(self.last.bias)

    def forward(self, x: Tensor) -> Tensor:
        x = self.first(x)
        for block in self.blocks:
            x = x + block(x)
        return self.last(F.silu(x))


class GaussianModel(nn.Module):
    """Features `[B, F]` to a mean and a log deviation `[B, H, C]`, and the logits `[B, sum(choices)]`."""

    def __init__(
        self, features: int, shape: tuple[int, int], choices: list[int], width: int, blocks: int
    ) -> None:
        super().__init__()
        self.shape, self.choices = shape, choices
        self._sizes = [shape[0] * shape[1]] * 2 + [sum(choices)]
        self.network = ResidualNetwork(features, sum(self._sizes), width, blocks)

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        mean, raw, logits = self.network(features).split(self._sizes, dim=1)
        # A deviation begins at 0.6, that of uniformly random actions.
        log_std = LEAST_LOG_STD + (MOST_LOG_STD - LEAST_LOG_STD) * (raw + 1.9).sigmoid()
        shape = (features.shape[0], *self.shape)
        return mean.reshape(shape), log_std.reshape(shape), logits

    def loss(self, features: Tensor, actions: Tensor) -> Tensor:
        """`actions` are `[B, H, A]`."""
        (mean, log_std, logits), size = self(features), self.shape[1]
        loss = losses.beta_nll_loss(mean, log_std, actions[..., :size]) if size else logits.new_zeros(())
        if self.choices:
            chosen = actions[:, 0, size:].split(self.choices, 1)
            loss = loss + losses.choice_loss(logits.split(self.choices, 1), chosen)
        return loss
