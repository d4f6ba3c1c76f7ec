"""The steps of `OptimizerStep` and `Polyak`, for gradients that are already in one flat buffer."""

import math

import numpy as np
import torch
from numpy import float32, ndarray

from lightning_sac.errors import require
from lightning_sac.training.backends.cpu_kernels.compiling import Table, cell, kernel, view
from lightning_sac.training.optimization import OptimizerStep, Step

TINY = float32(1e-30)


class FlatOptimizerStep:
    """It works on the memory of the weights and of torch's Adam, so checkpoints need no conversion.

    Attributes:
        slots: Each parameter's gradient and each running statistic's change, as views of the buffer.
            A flag for each rank follows them, which makes it the message that `OptimizerStep` all-reduces.
    """

    def __init__(self, descent: OptimizerStep) -> None:
        self.descent, optimizer = descent, descent.optimizer
        tensors = [*descent.parameters, *descent.statistics]
        sizes = [tensor.numel() for tensor in tensors]
        self._message = torch.zeros(sum(sizes) + descent.ranks.count, dtype=torch.float32)
        *parts, self._flags = self._message.split([*sizes, descent.ranks.count])
        self.slots = {tensor: part.view_as(tensor) for tensor, part in zip(tensors, parts, strict=True)}
        clipped = sum(parameter.numel() for parameter in optimizer.param_groups[0]["params"])
        self._clipped, self._unclipped = np.split(view(self._message)[: sum(sizes)], [clipped])
        self._statistics = Table((view(tensor), view(self.slots[tensor])) for tensor in descent.statistics)
        self._unit_norm = Table(
            (view(weight), view(weight)[: weight.shape[-1]]) for weight in descent.unit_norm
        )
        self._groups = [Table(map(self._adam_row, group["params"])) for group in optimizer.param_groups]
        self._gradients = [(parameter, self.slots[parameter]) for parameter in descent.parameters]

    def step(self, loss: float, step: Step | None = None) -> float:
        """Take one step, through `step` if given, and return the gradient's norm before clipping."""
        descent, ranks = self.descent, self.descent.ranks
        if descent.pull is not None:
            for (parameter, gradient), anchor in zip(self._gradients, descent.pull[1], strict=True):
                gradient.add_(parameter.detach() - anchor.view_as(parameter), alpha=descent.pull[0])
        norm = _norm(self._clipped)
        bad = not math.isfinite(loss + norm + _norm(self._unclipped))
        if ranks.count > 1:
            self._message.mul_(ranks.share)
            self._flags.zero_()[ranks.rank] = bad
            ranks.sum_(self._message)
            if self._flags.any():
                descent.guard.record(descent.name, self._flags > 0)
            norm = _norm(self._clipped)
        elif bad:
            descent.guard.record(descent.name, torch.tensor(True))
        if descent.settings.gradient_clip is not None and norm + 1e-6 > descent.settings.gradient_clip:
            self._clipped *= descent.settings.gradient_clip / (norm + 1e-6)
        if step is None:
            self._apply()
            return norm
        for parameter, gradient in self._gradients:
            parameter.grad = gradient  # Lightning's hooks may read it.
        descent.step_instead(step, self._apply)
        return norm

    def _apply(self) -> None:
        if self.descent.guard.tripped:
            return
        for group, table in zip(self.descent.optimizer.param_groups, self._groups, strict=True):
            _adam(table.cells, *map(float, (group["lr"], *group["betas"], group["eps"])))
        _finish(self._unit_norm.cells, self._statistics.cells)

    def _adam_row(self, parameter: torch.Tensor) -> list[ndarray]:
        state = self.descent.optimizer.state[parameter]
        steps = state.setdefault("step", torch.zeros((), dtype=torch.float32))
        moments = [state.setdefault(key, torch.zeros_like(parameter)) for key in ("exp_avg", "exp_avg_sq")]
        fitting = steps.numel() == 1 and all(m.shape == parameter.shape for m in moments)
        require(fitting, "The optimizer's state does not fit the model's weights. Is the checkpoint damaged?")
        steps = state["step"] = steps.float()
        return [view(tensor) for tensor in (parameter, self.slots[parameter], *moments, steps)]


@kernel
def _norm(values: ndarray) -> float:
    squares = float32(0)
    for i in range(len(values)):
        squares += values[i] * values[i]
    return math.sqrt(squares)


@kernel
def _adam(cells: ndarray, lr: float, beta1: float, beta2: float, eps: float) -> None:
    """One step of Adam (Kingma and Ba, 2015). A row has a weight, its gradient, moments and count."""
    new1, new2, least = float32(1 - beta1), float32(1 - beta2), float32(eps)
    for row in range(len(cells)):
        weight, gradient = cell(cells, row, 0), cell(cells, row, 1)
        first, second, steps = cell(cells, row, 2), cell(cells, row, 3), cell(cells, row, 4)
        steps[0] += 1
        rate, correction = float32(lr / (1 - beta1 ** steps[0])), float32((1 - beta2 ** steps[0]) ** -0.5)
        for i in range(len(weight)):
            m = first[i] + new1 * (gradient[i] - first[i])
            v = second[i] + new2 * (gradient[i] * gradient[i] - second[i])
            # A dead unit's moments would decay to subnormal numbers, on which many CPUs are very slow.
            first[i], second[i] = float32(0) if abs(m) < TINY else m, float32(0) if v < TINY else v
            weight[i] -= rate * m / (np.sqrt(v) * correction + least)


@kernel
def _finish(matrices: ndarray, statistics: ndarray) -> None:
    """Scale each matrix's rows, as long as its first, to length 1. Add each statistic's change to it."""
    for row in range(len(matrices)):
        weight, width = cell(matrices, row, 0), len(cell(matrices, row, 1))
        for start in range(0, len(weight), width):
            unit = weight[start : start + width]
            scale = float32(1 / _norm(unit))
            for i in range(width):
                unit[i] *= scale
    for row in range(len(statistics)):
        statistic, change = cell(statistics, row, 0), cell(statistics, row, 1)
        for i in range(len(change)):
            statistic[i] += change[i]


@kernel
def polyak(cells: ndarray, rate: float32) -> None:
    """`target += rate (source - target)` for each row of the two. At a rate of 1 it copies exactly."""
    for row in range(len(cells)):
        target, source = cell(cells, row, 0), cell(cells, row, 1)
        for i in range(len(target)):
            moved = target[i] + rate * (source[i] - target[i])
            target[i] = source[i] if rate == 1 else moved
