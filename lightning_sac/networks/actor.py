"""The policy's network."""

from typing import Any

from torch import Tensor, nn

from lightning_sac.core.options import as_group
from lightning_sac.core.parts import build_part
from lightning_sac.networks.heads import ActionHead, GaussianHead
from lightning_sac.networks.trunk import build_trunk
from lightning_sac.settings import ActorSettings


class Actor(nn.Module):
    """Features `[B, F]` to actions `[B, A]`. The caller brings the noise, and so owns the randomness."""

    def __init__(
        self, features: int, actions: int, settings: ActorSettings | dict[str, Any] | None = None
    ) -> None:
        super().__init__()
        self.settings = settings = as_group(ActorSettings, settings or {}, "actor")
        if settings.head:
            head = build_part(settings.head, ActionHead, actions)
        else:
            bounds = settings.log_std_bounds, settings.bounds_are_soft
            head = GaussianHead(actions, settings.squash, *bounds, settings.std)
        self.mlp, self.head = build_trunk(features, head.size, settings), head

    def output(self, features: Tensor) -> Tensor:
        """What the head reads: `[B, head.size]`, at full precision also under autocast."""
        output = self.mlp(features)
        return output.float() if output.element_size() < 4 else output

    def forward(self, features: Tensor, noise: Tensor | None = None) -> Tensor:
        """The action for standard normal `noise`; without noise, the deterministic one."""
        return self.head.mode(self.output(features)) if noise is None else self.sample(features, noise)[0]

    def sample(self, features: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """An action and its log-probability `[B]`, both differentiable."""
        return self.head.sample(self.output(features), noise)

    def gaussian(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """With a Gaussian head: the mean and the log standard deviation, before the squash."""
        return self.head.gaussian(self.output(features))

    def draw(self, mean: Tensor, log_std: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """`sample`, from the result of `gaussian`."""
        return self.head.draw(mean, log_std, noise)

    def squashed(self, mean: Tensor) -> Tensor:
        return mean.tanh() if self.settings.squash else mean
