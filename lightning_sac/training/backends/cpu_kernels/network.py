"""An `MLP`'s forward and backward pass, as two lists of calls on buffers that are made once."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy import float32, ndarray
from torch import Tensor, nn

from lightning_sac.networks.ensemble import EnsembleBatchNorm, EnsembleLayerNorm
from lightning_sac.networks.mlp import MLP
from lightning_sac.training.backends.cpu_kernels.compiling import (
    Table,
    cell,
    floats_at,
    integers_at,
    kernel,
    share,
    view,
)
from lightning_sac.training.backends.cpu_kernels.helper import Helper
from lightning_sac.training.backends.cpu_kernels.products import Products

LAYER_NORM_EPS = 1e-5
WIDE = 128
"""Narrower layers gain too little from bfloat16."""
LARGE = 4096
"""The activations from which a second thread gains more than it costs."""


class MLPPass:
    """One way to run an MLP. The backward pass replaces every activation by its gradient, in place.

    Attributes:
        input: `[E, inputs, B]`. Fill it before `forward`.
        output: `[E, outputs, kept]`. Replace it by its gradient before `backward`.
    """

    def __init__(
        self,
        mlp: MLP,
        size: int,
        buffers: dict[Any, Tensor],
        helper: Helper,
        *,
        training: bool,
        slots: dict[Tensor, Tensor] | None = None,
        kept: slice = slice(None),
        bfloat16: bool = False,
    ) -> None:
        """
        Args:
            size: The batch size.
            buffers: Passes of one shape share these and so stay in the cache. Only one is valid at a time.
            training: Normalise by the batch's statistics, not by the running ones.
            slots: Where each parameter's gradient and each running statistic's change go. With them the
                weights' gradients are computed, and without them the input's.
            kept: The part of the batch whose output is needed. The rest only counts in the statistics.
            bfloat16: Round the factors of wide products. The output layer's forward product is exempt.
        """
        self._buffers, self._training, self._slots = buffers, training, slots or {}
        self._forward: list[Callable[[], Any]] = []
        self._backward: list[Callable[[], Any]] = []
        self._tracked: list[list[ndarray]] = []
        self._depth, self._products, self._bfloat16 = 0, Products(helper), bfloat16
        self._helper, self._tables = helper, list[Table]()
        layers: list[Any] = list(mlp.layers)
        first = layers[0].linear if layers else mlp.output
        x = self._input = self._buffer(mlp.members, first.weight.shape[2], size)
        if mlp.input_norm is not None:
            x = self._affine(x, mlp.input_norm, relu=False)
        for layer in layers:
            x = self._product(x, layer.linear.weight, hidden=True)
            if isinstance(layer.norm, EnsembleLayerNorm):
                x = self._standardize(self._affine(x, layer.linear, relu=False))
            relu = type(layer.activation) is nn.ReLU
            x = self._affine(x, layer.norm or layer.linear, relu)
            x = x if relu else self._activate(x, layer.activation)
        if kept != slice(None):
            rest = slice(kept.stop, None) if kept.start is None else slice(kept.start)
            self._backward.append(partial(x.numpy()[..., rest].fill, 0))
            x = x[..., kept]
        x = self._affine(self._product(x, mlp.output.weight, hidden=False), mlp.output, relu=False)
        if self._tracked:
            self._tables.append(Table(self._tracked))
            rates = float32(size / (size - 1)), float32(EnsembleBatchNorm.momentum)
            self._forward.append(partial(_track, self._tables[-1].cells, *rates))
        self.input, self.output = self._input.numpy(), x.numpy()

    def forward(self) -> ndarray:
        for call in self._forward:
            call()
        return self.output

    def backward(self) -> ndarray:
        for call in reversed(self._backward):
            call()
        return self.input

    def _buffer(self, *shape: int) -> Tensor:
        self._depth += 1
        return self._buffers.setdefault((self._depth, shape), torch.zeros(shape, dtype=torch.float32))

    def _product(self, x: Tensor, parameter: Tensor, hidden: bool) -> Tensor:
        """`y = W x`, so `dW = dy x^T` and `dx = W^T dy`."""
        weight, plan = parameter.detach(), self._products.plan
        members, outputs, inputs = weight.shape
        y = self._buffer(members, outputs, x.shape[2])
        self._forward.append(plan(weight, x, y, self._bfloat16 and hidden and inputs >= WIDE))
        rounded = self._bfloat16 and max(inputs, outputs) >= WIDE
        if not self._slots or x is not self._input:
            self._backward.append(plan(weight.mT, y, x, rounded))
        if self._slots:
            self._backward.append(plan(y, x.mT, self._slots[parameter], rounded))
        return y

    def _affine(self, x: Tensor, layer: Any, relu: bool) -> Tensor:
        """A batch norm, a layer norm's gain and bias, or a linear layer's bias; then perhaps a ReLU."""
        y, size = self._buffer(*x.shape), x.shape[2]
        rows = x.numel() // size
        gain, mean, variance = np.ones(rows, float32), np.zeros(rows, float32), np.ones(rows, float32)
        gain_gradient, bias_gradient = np.zeros((2, rows), float32)
        batch_norm = isinstance(layer, EnsembleBatchNorm)
        if batch_norm or isinstance(layer, EnsembleLayerNorm):
            gain = view(layer.weight)
            gain_gradient = view(self._slots[layer.weight]) if self._slots else gain_gradient
        bias_gradient = view(self._slots[layer.bias]) if self._slots else bias_gradient
        if batch_norm and not self._training:
            mean, variance = view(layer.running_mean), view(layer.running_var)
        options = [layer.eps if batch_norm else 0, 0 if relu else -np.inf, batch_norm and self._training]
        arrays = view(x), view(y), gain, view(layer.bias), mean, variance, np.array(options, float32)
        self._tables.append(table := Table([[*arrays, gain_gradient, bias_gradient]]))
        self._forward.append(self._helper.plan(_affine, table.cells, large=x.numel() >= LARGE))
        self._backward.append(self._helper.plan(_affine_backward, table.cells, large=x.numel() >= LARGE))
        if batch_norm and self._slots and layer.track_running_stats:
            # Only the changes are noted. The optimizer's step applies them, if all is finite.
            pairs = (mean, layer.running_mean), (variance, layer.running_var)
            self._tracked.append([a for new, old in pairs for a in (new, view(old), view(self._slots[old]))])
        return y

    def _activate(self, source: Tensor, activation: nn.Module) -> Tensor:
        """Any other than ReLU runs as it is, and autograd gives its slope."""
        result = self._buffer(*source.shape)
        x, y = source.numpy(), result.numpy()

        def backward() -> None:
            leaf = source.detach().requires_grad_()
            x[:] = torch.autograd.grad(activation(leaf), leaf, result)[0].numpy()

        self._forward.append(lambda: np.copyto(y, activation(source).numpy()))
        self._backward.append(backward)
        return result

    def _standardize(self, source: Tensor) -> Tensor:
        """`y = (x - mean) / sigma` over the features, so `dx = (dy - mean(dy) - y mean(y dy)) / sigma`."""
        result = self._buffer(*source.shape)
        x, y = source.numpy(), result.numpy()
        inverse = np.zeros_like(x[:, :1])

        def mean_product(a: ndarray, b: ndarray) -> ndarray:
            return np.einsum("efb,efb->eb", a, b)[:, None] / x.shape[1]

        def forward() -> None:
            x[:] -= x.mean(1, keepdims=True)
            inverse[:] = (mean_product(x, x) + LAYER_NORM_EPS) ** -0.5
            x[:] *= inverse
            y[:] = x

        def backward() -> None:
            x[:] *= -mean_product(x, y)
            x[:] += y - y.mean(1, keepdims=True)
            x[:] *= inverse

        self._forward.append(forward)
        self._backward.append(backward)
        return result


def _affine(table: int, height: int, first: int, end: int) -> None:
    """`y = max(gain (x - mean) / sqrt(variance + eps) + bias, floor)` on rows `[R, B]`.

    With `measure`, `mean` and `variance` are first set to those of each row.
    """
    cells = integers_at(table, (height, 9, 2))
    gain, bias, mean, variance = cell(cells, 0, 2), cell(cells, 0, 3), cell(cells, 0, 4), cell(cells, 0, 5)
    (eps, floor, measure), rows, size = cell(cells, 0, 6), len(gain), cells[0, 0, 1] // len(gain)
    x, y = floats_at(cells[0, 0, 0], (rows, size)), floats_at(cells[0, 1, 0], (rows, size))
    for r in range(*share(rows, first, end)):
        if measure:
            total = squares = float32(0)
            for b in range(size):
                total += x[r, b]
            center = total / float32(size)
            for b in range(size):
                squares += (x[r, b] - center) * (x[r, b] - center)
            mean[r], variance[r] = center, squares / float32(size)
        center, scale, shift = mean[r], gain[r] / np.sqrt(variance[r] + eps), bias[r]
        for b in range(size):
            value = (x[r, b] - center) * scale + shift
            y[r, b] = floor if value < floor else value


def _affine_backward(table: int, height: int, first: int, end: int) -> None:
    """Given the gradient of `_affine`'s output in `y`, replace `x` by its own.

    Let `g` be that gradient where the output was above the floor, and `u = (x - mean) / sigma`. Then
    `dbias = sum g`, `dgain = sum g u`, and `dx = (gain / sigma) (g - (dbias + u dgain) / B)`. The terms
    over `B` are the paths through the batch's statistics, so they need `measure`.
    """
    cells = integers_at(table, (height, 9, 2))
    gain, bias, mean, variance = cell(cells, 0, 2), cell(cells, 0, 3), cell(cells, 0, 4), cell(cells, 0, 5)
    (eps, floor, measure), rows, size = cell(cells, 0, 6), len(gain), cells[0, 0, 1] // len(gain)
    x, y = floats_at(cells[0, 0, 0], (rows, size)), floats_at(cells[0, 1, 0], (rows, size))
    gain_gradient, bias_gradient = cell(cells, 0, 7), cell(cells, 0, 8)
    for r in range(*share(rows, first, end)):
        center, inverse, shift = mean[r], float32(1) / np.sqrt(variance[r] + eps), bias[r]
        scale = gain[r] * inverse
        total = weighted = float32(0)
        for b in range(size):
            g, centered = y[r, b], x[r, b] - center
            g = g if centered * scale + shift > floor else float32(0)
            total += g
            weighted += g * centered
        gain_gradient[r], bias_gradient[r] = weighted * inverse, total
        part = float32(measure) / float32(size)
        offset, slope = total * part, weighted * inverse * inverse * part
        for b in range(size):
            g, centered = y[r, b], x[r, b] - center
            g = g if centered * scale + shift > floor else float32(0)
            x[r, b] = scale * (g - offset - centered * slope)


@kernel
def _track(cells: ndarray, unbias: float32, momentum: float32) -> None:
    """Note how running statistics would move. A row has two triples of measured, running and change."""
    for row in range(len(cells)):
        for first, factor in ((0, float32(1)), (3, unbias)):
            measured, running = cell(cells, row, first), cell(cells, row, first + 1)
            change = cell(cells, row, first + 2)
            for i in range(len(change)):
                change[i] = momentum * (factor * measured[i] - running[i])
