"""One optimizer step that is the same on every rank, and that a non-finite loss cannot spoil."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lightning_sac.core.batch import Batch
from lightning_sac.core.distributed import DistributedContext
from lightning_sac.core.options import dotted
from lightning_sac.errors import TrainingError
from lightning_sac.settings import NetworkSettings, ScheduleSettings

LOSSES = ("critic", "actor")
ACTOR_LOSSES = ("actor_loss", "temperature_loss", "cloning_loss", "behavior_loss")
"""What the actor's optimizer minimises the sum of."""
Step = Callable[[], Any]


class NonFiniteGuard:
    """Remembers on the device which loss was the first not to be finite, and on which ranks.

    From then on no weight changes, so the host need not wait for the answer on every update.
    """

    def __init__(self, ranks: DistributedContext, device: torch.device) -> None:
        self.rank = ranks.rank
        self.culprits = torch.zeros(len(LOSSES), ranks.count, dtype=torch.bool, device=device)
        self.tripped = torch.zeros((), dtype=torch.bool, device=device)

    def record(self, loss: str, bad: Tensor) -> None:
        """`bad` is this rank's flag, or one for each rank."""
        self.culprits[LOSSES.index(loss), slice(None) if bad.ndim else self.rank] |= bad & ~self.tripped
        self.tripped.copy_(self.culprits.any())

    def check(self, update: int, batch: Batch | None = None) -> None:
        if not self.tripped:
            return
        loss = int(self.culprits.any(1).int().argmax())
        ranks = self.culprits[loss].nonzero().flatten().tolist()
        where = f" on rank {', '.join(map(str, ranks))}" if self.culprits.shape[1] > 1 else ""
        columns = dotted(batch._asdict()).items() if batch else ()
        bad = [name for name, value in columns if isinstance(value, Tensor) and not value.isfinite().all()]
        cause = "Check the size of rewards and observations, lower the learning rates or set gradient_clip."
        if bad:
            cause = f"The batch holds NaN or infinity in {', '.join(bad)}."
        raise TrainingError(
            f"The {LOSSES[loss]} loss or its gradient was not finite{where} by update {update}. "
            f"It changed no weight and no checkpoint. {cause}"
        )


class OptimizerStep:
    """Adam on some modules, with one flat all-reduce a step.

    DDP's own reducer stays idle: it expects one backward pass that reaches every parameter, and it stops
    synchronising buffers under manual optimization. Here the modules' running statistics travel with the
    gradients.
    """

    def __init__(
        self,
        name: str,
        modules: Sequence[nn.Module],
        settings: NetworkSettings,
        ranks: DistributedContext,
        guard: NonFiniteGuard,
        others: Sequence[tuple[nn.Module, float]] = (),
    ) -> None:
        """`others` have learning rates of their own and are not clipped. They may be parts of `modules`."""
        self.name, self.settings, self.ranks, self.guard = name, settings, ranks, guard
        groups = [(_trainable([module]), lr) for module, lr in others]
        apart = {parameter for parameters, _ in groups for parameter in parameters}
        groups.insert(0, ([p for p in _trainable(modules) if p not in apart], settings.lr))
        groups = [(parameters, lr) for parameters, lr in groups if parameters]
        modules = [*modules, *(module for module, _ in others)]
        self.rates = [lr for _, lr in groups]
        self.parameters = [parameter for parameters, _ in groups for parameter in parameters]
        self.optimizer = torch.optim.Adam([{"params": p, "lr": lr} for p, lr in groups], fused=True)
        self.statistics = [b for b in nn.ModuleList(modules).buffers() if b.is_floating_point()]
        self.unit_norm = [
            w for m in modules for w in getattr(getattr(m, "mlp", None), "unit_norm_weights", list)()
        ]
        self.pull: tuple[float, list[Tensor]] | None = None
        """A proximal term: its weight, and the values that the parameters are drawn to."""
        self._sizes = [parameter.numel() for parameter in self.parameters]
        self._clipped = sum(parameter.numel() for parameter in groups[0][0])
        self._good_statistics = self._flat(self.statistics)

    def set_rates(self, factor: float) -> None:
        """Rates and betas come from the settings on every step, so a resumed run takes the current ones."""
        for group, rate in zip(self.optimizer.param_groups, self.rates, strict=True):
            group["lr"], group["betas"] = rate * factor, tuple(self.settings.betas)

    def minimize(self, loss: Tensor, step: Step | None = None) -> Tensor:
        """Take one step, through `step` if given, and return the gradient's norm before clipping."""
        weighted = loss if self.ranks.count == 1 else loss * self.ranks.share
        gradients = torch.autograd.grad(weighted, self.parameters, materialize_grads=True)
        with torch.no_grad():
            gradient, statistics = self._flat(gradients), self._flat(self.statistics)
            if self.pull is not None:
                gradient.add_(self._flat(self.parameters) - self._flat(self.pull[1]), alpha=self.pull[0])
            bad = ~(loss + gradient.dot(gradient) + statistics.sum()).isfinite()
            if self.ranks.count > 1:
                gradient, statistics, bad = self._all_reduce(gradient, statistics, bad)
            self.guard.record(self.name, bad)
            self._good_statistics.copy_(self._good_statistics.where(self.guard.tripped, statistics))
            copy_from_flat(self._good_statistics, self.statistics)

            norm = gradient[: self._clipped].norm()
            if self.settings.gradient_clip is not None:
                gradient[: self._clipped] *= (self.settings.gradient_clip / (norm + 1e-6)).clamp(max=1)
            for parameter, part in zip(self.parameters, gradient.split(self._sizes), strict=True):
                parameter.grad = part.view_as(parameter)
            self._step(step or self.optimizer.step)
        return norm

    def step_instead(self, wrapper: Step, work: Step) -> None:
        """Let Lightning's `wrapper` count a step and call its hooks, with `work` in the optimizer's place."""
        vars(self.optimizer)["step"] = lambda closure: (closure(), work())
        try:
            wrapper()
        finally:
            del vars(self.optimizer)["step"]

    def _step(self, step: Step) -> None:
        tripped = self.guard.tripped
        if tripped.device.type not in ("cpu", "cuda") and tripped:
            return  # Only those two devices' fused Adam reads the flag below.
        vars(self.optimizer)["found_inf"] = tripped.float()
        step()
        for weight in self.unit_norm:
            weight.div_(weight.norm(dim=-1, keepdim=True).masked_fill_(tripped, 1))

    def _all_reduce(self, gradient: Tensor, statistics: Tensor, bad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        flags = gradient.new_zeros(self.ranks.count)
        flags[self.ranks.rank] = bad
        change = (statistics - self._good_statistics) * self.ranks.share
        parts = (gradient, change, flags)
        gradient, change, flags = self.ranks.sum_(torch.cat(parts)).split([len(part) for part in parts])
        return gradient, self._good_statistics + change, flags > 0

    def _flat(self, tensors: Sequence[Tensor]) -> Tensor:
        return flat_copy(tensors) if tensors else self.parameters[0].new_zeros(0)


class Polyak:
    """Moves target networks towards their sources, buffers included."""

    def __init__(self, sources: Sequence[nn.Module], targets: Sequence[nn.Module]) -> None:
        pairs = list(zip(_tensors(targets), _tensors(sources), strict=True))
        self._targets = [target for target, _ in pairs if target.is_floating_point()]
        self._sources = [source for _, source in pairs if source.is_floating_point()]
        self._counters = [(target, source) for target, source in pairs if not target.is_floating_point()]

    @torch.no_grad()
    def step(self, tau: float, guard: NonFiniteGuard) -> None:
        rate = self._targets[0].new_full((), tau).masked_fill_(guard.tripped, 0)
        torch._foreach_lerp_(self._targets, self._sources, [rate] * len(self._targets))
        for target, source in self._counters:
            target.copy_(source)


def rate_factor(schedule: ScheduleSettings, update: int) -> float:
    if schedule.updates is None:
        return 1.0
    progress = min(update / schedule.updates, 1.0)
    remaining = 1 - progress if schedule.shape == "linear" else (1 + math.cos(math.pi * progress)) / 2
    return schedule.final_factor + (1 - schedule.final_factor) * remaining


def addresses(tensors: Iterable[Tensor], descents: Iterable[OptimizerStep]) -> list[int]:
    """They change if a callback gives a weight new memory, or loads or clears an optimizer's state."""
    states = [state for descent in descents for state in descent.optimizer.state.values()]
    return [
        *map(Tensor.data_ptr, tensors),
        *[value.data_ptr() for state in states for value in state.values()],
    ]


def flat_copy(tensors: Iterable[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().reshape(-1) for tensor in tensors])


def copy_from_flat(flat: Tensor, tensors: Sequence[Tensor]) -> None:
    for tensor, part in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=False):
        tensor.copy_(part.view_as(tensor))


def _trainable(modules: Iterable[Any]) -> list[Tensor]:
    return [parameter for module in modules for parameter in module.parameters() if parameter.requires_grad]


def _tensors(modules: Iterable[nn.Module]) -> list[Tensor]:
    return [tensor for module in modules for tensor in (*module.parameters(), *module.buffers())]
