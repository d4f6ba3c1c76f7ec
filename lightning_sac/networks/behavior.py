"""A model of the policy that made the data."""

from torch import Tensor, nn

from lightning_sac.networks.mlp import MLP
from lightning_sac.settings import NetworkSettings

LOG_STD_CENTER, LOG_STD_RANGE = -1.5, 2.0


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
