"""An optimizer step that is the same on every rank, and that a non-finite loss cannot spoil."""

from collections.abc import Iterable, Sequence
from functools import reduce
from typing import Any

import torch
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_sac.algorithm.update import Losses, Phase
from lightning_sac.core.distributed import DistributedContext
from lightning_sac.networks import MLP
from lightning_sac.networks.encoders.backbone import backbones
from lightning_sac.training import compat
from lightning_sac.training.guard import NonFiniteGuard
from lightning_sac.training.optimizers import held_by, trainable

Gradients = Sequence[Tensor | None]


class OptimizerStep:
    """Trains the parameters of a phase on its losses, through whichever optimizers hold them.

    Ranks exchange one flat message a step, in which running statistics travel with the gradients.

    Attributes:
        statistics: The buffers that a forward pass may change.
        unit_norm: The weights whose rows are kept at length 1.
    """

    def __init__(
        self, model: Any, optimizers: Sequence[Optimizer], ranks: DistributedContext, guard: NonFiniteGuard
    ) -> None:
        self.model, self.optimizers, self.ranks, self.guard = model, optimizers, ranks, guard
        agent = model.agent
        self._actor_side = set(model.actor_parameters())
        self.unclipped = set(trainable(agent.temperature, agent.behavior, *backbones(agent)))
        self.unit_norm = [w for m in model.modules() if isinstance(m, MLP) for w in m.unit_norm_weights()]
        steady = [agent.normalizer, agent.action_scaler, agent.reward_scale, agent.cameras]
        left_out = set(nn.ModuleList([*steady, agent.target_encoder, agent.target_critic]).buffers())
        saved = model.state_dict(keep_vars=True)
        buffers = (buffer for name, buffer in model.named_buffers() if name in saved)
        self.statistics = [b for b in buffers if b.is_floating_point() and b not in left_out]

    def parameters(self, phase: Phase) -> list[Tensor]:
        """Those that `gradient_clip` applies to come first."""
        own = [p for p in held_by(self.optimizers) if (p in self._actor_side) == (phase == "actor")]
        return sorted(own, key=lambda parameter: parameter in self.unclipped)

    def begin_update(self) -> None:
        self._good_statistics = self._flat(self.statistics)

    def __call__(self, phase: Phase, losses: Losses) -> Tensor:
        """Take one step on the sum of `losses`, and return the gradient's norm before clipping."""
        parameters, loss = self.parameters(phase), reduce(torch.add, losses.values())
        gradients = self._backward(loss, parameters) if parameters else []
        with torch.no_grad():
            reached = [gradient is not None for gradient in gradients]
            pairs = zip(parameters, gradients, strict=True)
            flat = self._flat([torch.zeros_like(p) if g is None else g for p, g in pairs])
            flat, reached = self._agree(phase, loss, flat, reached)
            clipped = flat[: sum(p.numel() for p in parameters if p not in self.unclipped)]
            norm, limit = clipped.norm(), getattr(self.model.settings, phase).gradient_clip
            if limit is not None:
                clipped *= (limit / (norm + 1e-6)).clamp(max=1)
            parts = zip(parameters, flat.split([p.numel() for p in parameters]), reached, strict=False)
            self._apply({parameter: part.view_as(parameter) for parameter, part, used in parts if used})
        return norm

    def _backward(self, loss: Tensor, parameters: list[Tensor]) -> Gradients:
        return torch.autograd.grad(loss, parameters, allow_unused=True)

    def _step(self, optimizer: Optimizer) -> None:
        optimizer.step()

    def _agree(
        self, phase: Phase, loss: Tensor, flat: Tensor, reached: list[bool]
    ) -> tuple[Tensor, list[bool]]:
        """Average the gradient and the statistics over the ranks, and tell the guard if they are finite."""
        before, statistics, ranks = self._good_statistics, self._flat(self.statistics), self.ranks
        change = (statistics - before).where(statistics != before, 0)
        bad = ~(loss + flat.dot(flat) + change.sum()).isfinite()
        if ranks.count > 1:
            flags = flat.new_zeros(ranks.count)
            flags[ranks.rank] = bad
            parts = [flat * ranks.share, change * ranks.share, flags, flat.new_tensor(reached)]
            flat, change, flags, anywhere = ranks.sum_(torch.cat(parts)).split([len(p) for p in parts])
            statistics, bad = before + change, flags > 0
            reached = reached if all(reached) else (anywhere > 0).tolist()
        self.guard.record(phase, bad)
        self._good_statistics = before.where(self.guard.tripped, statistics)
        copy_from_flat(self._good_statistics, self.statistics)
        return flat, reached

    def _apply(self, gradients: dict[Tensor, Tensor]) -> None:
        tripped = self.guard.tripped
        for optimizer in self.optimizers:
            if gradients.keys().isdisjoint(held := held_by([optimizer])):
                continue
            for parameter in held:
                parameter.grad = gradients.get(parameter)  # So it leaves those of the other phase alone.
            fused = all(group.get("fused") for group in optimizer.param_groups)
            if fused and tripped.device.type in ("cpu", "cuda"):
                compat.skip_step_if(optimizer, tripped)
                self._step(optimizer)
                compat.skip_step_if(optimizer, None)
            elif not tripped:
                self._step(optimizer)
        for weight in self.unit_norm:
            if weight in gradients:
                weight.div_(weight.norm(dim=-1, keepdim=True).masked_fill_(tripped, 1))

    def _flat(self, tensors: Sequence[Tensor]) -> Tensor:
        return flat_copy(tensors) if tensors else self.model.agent.reward_scale.value.new_zeros(0)


class HookedOptimizerStep(OptimizerStep):
    """The same through `manual_backward` and Lightning's optimizers, with all of their hooks.

    Attributes:
        stepping: Whether an optimizer is stepping on our behalf, and not on a subclass's.
    """

    stepping = False

    def _backward(self, loss: Tensor, parameters: list[Tensor]) -> Gradients:
        model, trainer = self.model, self.model.trainer
        for optimizer in self.optimizers:
            if not set(parameters).isdisjoint(held_by([optimizer])):
                compat.call_hooks(trainer, "on_before_zero_grad", optimizer)
                model.optimizer_zero_grad(trainer.current_epoch, self._batch_index(), optimizer)
        # An own `backward` may take no further argument. It then also fills gradients that no step reads.
        model.manual_backward(loss, **{} if is_overridden("backward", model) else {"inputs": parameters})
        return [parameter.grad for parameter in parameters]

    def _step(self, optimizer: Optimizer) -> None:
        model, wrapped = self.model, self.model.optimizers()
        wrapper = wrapped[self.optimizers.index(optimizer)] if isinstance(wrapped, list) else wrapped
        model.configure_gradient_clipping(optimizer, None, None)
        self.stepping = True
        model.optimizer_step(model.current_epoch, self._batch_index(), wrapper, compat.do_nothing)
        self.stepping = False

    def _batch_index(self) -> int:
        return self.model.trainer.fit_loop.epoch_loop.batch_idx


@torch.no_grad()
def average_gradients(optimizer: Optimizer, ranks: DistributedContext) -> None:
    """For an optimizer that a subclass steps itself, since DDP's own reducer stays idle."""
    parameters = [parameter for parameter in held_by([optimizer]) if parameter.grad is not None]
    gradients: Any = [parameter.grad for parameter in parameters]
    if gradients and ranks.count > 1:
        copy_from_flat(ranks.mean(flat_copy(gradients)), gradients)


def flat_copy(tensors: Iterable[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().reshape(-1) for tensor in tensors])


def copy_from_flat(flat: Tensor, tensors: Sequence[Tensor]) -> None:
    for tensor, part in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=False):
        tensor.copy_(part.view_as(tensor))
