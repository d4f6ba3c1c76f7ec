"""Layers for `E` independent networks at once. They take and give `[E, B, features]`."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_sac.core.distributed import DistributedContext


class EnsembleLinear(nn.Module):
    """One batched matrix product. Its owner draws the weights."""

    is_ensemble = True

    def __init__(self, members: int, inputs: int, outputs: int, bias: bool = True) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(members, outputs, inputs))
        self.bias = nn.Parameter(torch.zeros(members, 1, outputs)) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        if self.bias is None:
            return torch.bmm(x, self.weight.mT)
        return torch.baddbmm(self.bias, x, self.weight.mT)


class _Norm(nn.Module):
    def __init__(self, members: int, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(members, 1, width))
        self.bias = nn.Parameter(torch.zeros(members, 1, width))

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)
        nn.init.zeros_(self.bias)


class EnsembleLayerNorm(_Norm):
    def forward(self, x: Tensor) -> Tensor:
        return torch.addcmul(self.bias, F.layer_norm(x, x.shape[-1:]), self.weight)


class EnsembleRMSNorm(nn.Module):
    def __init__(self, members: int, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(members, 1, width))

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, x.shape[-1:], eps=1e-6) * self.weight


class EnsembleBatchNorm(_Norm):
    """Batch normalisation with statistics for each member.

    Attributes:
        track_running_stats: Whether batches move the running statistics, each by `momentum`.
        ranks: The processes whose batches count as one.
    """

    eps, momentum = 1e-3, 0.01
    running_mean: Tensor
    running_var: Tensor

    def __init__(self, members: int, width: int) -> None:
        super().__init__(members, width)
        self.track_running_stats = True
        self.ranks = DistributedContext()
        self.register_buffer("running_mean", torch.zeros(members, 1, width))
        self.register_buffer("running_var", torch.ones(members, 1, width))

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self.running_mean.zero_()
        self.running_var.fill_(1)

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return self._normalize(x, self.running_mean, self.running_var)
        if self.ranks.count > 1 or torch.compiler.is_compiling():  # A compiler fuses the plain form itself.
            return self._by_moments(x)
        # Torch's kernel wants one channel axis, so members and features share it.
        members, batch, width = x.shape
        flat = F.batch_norm(
            x.transpose(0, 1).reshape(batch, members * width),
            self.running_mean.view(-1) if self.track_running_stats else None,
            self.running_var.view(-1) if self.track_running_stats else None,
            self.weight.view(-1),
            self.bias.view(-1),
            training=True,
            momentum=self.momentum,
            eps=self.eps,
        )
        return flat.view(batch, members, width).transpose(0, 1)

    def _by_moments(self, x: Tensor) -> Tensor:
        x = x.to(self.weight.dtype)
        mean = self.ranks.mean(x.mean(1, keepdim=True))
        var = self.ranks.mean((x - mean).square().mean(1, keepdim=True))
        if self.track_running_stats:
            rows = x.shape[1] * self.ranks.count
            self.running_mean.lerp_(mean.detach(), self.momentum)
            self.running_var.lerp_(var.detach() * rows / (rows - 1), self.momentum)
        return self._normalize(x, mean, var)

    def _normalize(self, x: Tensor, mean: Tensor, var: Tensor) -> Tensor:
        return torch.addcmul(self.bias, x - mean, self.weight * (var + self.eps).rsqrt())
