"""Linear layers in the compute type, with or without LoRA. Layers that read the same input can share one matmul."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rlhf.kernels import private
from rlhf.kernels.gate import Activation, gate, gate_backward
from rlhf.kernels.matmul import linear, prepacked
from rlhf.kernels.rounding import rounded
from rlhf.models.linear import Linear
from rlhf.models.mode import Copy, Mode


class Projection:
    """Stands in for the `forward` of some linear layers, whose outputs it gives side by side.

    The modules and their parameters stay as they are. Matmuls read copies in the compute type, and frozen weights
    become views of their copy, so that they are stored once. So do weights whose masters are sharded.
    """

    def __init__(self, layers: Sequence[Linear], mode: Mode) -> None:
        self.layers, self.mode, self.widths = layers, mode, [layer.outputs for layer in layers]
        self.weights = [layer.weight for layer in layers]
        self.biases = [layer.bias for layer in layers if layer.bias is not None]
        self.factors = [factor for layer in layers for factor in layer.factors]
        self.used = False
        self.plain = Copy(mode, self.weights, self._plain)  # [out, in], without LoRA
        self.prepacked = Copy(mode, self.weights, lambda out: prepacked(self.plain()))
        self.bias = Copy(mode, self.biases, lambda out: torch.cat([rounded(b, mode.dtype) for b in self.biases]))
        # The layers' adapters as one: down is [ranks, in], and up [out, ranks] block-diagonal and scaled.
        self.down = Copy(mode, self.factors, lambda out: torch.cat(self.factors[::2]).to(mode.dtype))
        self.up = Copy(mode, self.factors, self._up)
        self._folded = Copy(mode, self.factors, self._fold)
        self._released = False

    def __call__(self, inputs: Tensor, activation: Activation | None = None) -> Tensor:
        """With an `activation`, the inputs pass its gate first, and the gate's result is not stored for autograd."""
        self.used = True
        if inputs.dtype != self.mode.dtype:
            inputs = inputs.to(self.mode.dtype)
        if not torch.is_grad_enabled():
            return self.multiply(inputs, activation)
        factors = self.factors if self.mode.adapter else ()
        return _Project.apply(self, activation, inputs, *self.weights, *self.biases, *factors)

    def part(self, index: int, inputs: Tensor) -> Tensor:
        """One layer's output. The others' wait for their calls with the same inputs."""
        waiting, layer = self.mode.waiting, self.layers[index]
        if layer not in waiting or waiting[layer][0] is not inputs:
            parts = private.writable_split(self(inputs), self.widths)
            waiting |= {each: (inputs, part) for each, part in zip(self.layers, parts, strict=True)}
        return waiting.pop(layer)[1]

    def multiply(self, inputs: Tensor, activation: Activation | None) -> Tensor:
        mode, bias = self.mode, self.bias() if self.biases else None
        if activation:
            inputs = mode.compiler.run(gate, inputs, activation)
        if not self.factors:
            return linear(inputs, self.prepacked() if mode.prepacked else self.plain(), bias)
        if mode.folded:
            return linear(inputs, self._folded() if mode.adapter else self.plain(), bias)
        if mode.adapter:
            # The matmul adds onto LoRA's part. Added to a result that is already rounded, a small part would vanish.
            outputs = linear(linear(inputs, self.down()), self.up())
            outputs.view(-1, outputs.shape[-1]).addmm_(inputs.flatten(0, -2), self.plain().T)
        else:
            outputs = linear(inputs, self.plain())
        return outputs if bias is None else outputs.add_(bias)

    def release(self) -> None:
        """For a model that never trains: keeps the weights in oneDNN's layout alone."""
        if self.prepacked().is_mkldnn:
            self._released = True
            self.plain.drop()
            del self.mode.copies[self.prepacked]  # it is the only form now, so nothing may drop it
            for weight in self.weights:
                weight.data = weight.new_empty(0)

    def restore(self) -> None:
        if self._released:
            self._store(self.prepacked().to_dense())
            self._released = False
            self.prepacked.drop()

    def values(self) -> dict[Tensor, Tensor]:
        """Each layer's weight as it is used, even if it was released."""
        parts = (self.prepacked().to_dense() if self._released else self.plain()).split(self.widths)
        return {layer.weight: layer.oriented(part) for layer, part in zip(self.layers, parts, strict=True)}

    def _plain(self, out: Tensor | None) -> Tensor:
        matrix = self._joined(out, adapter=False)
        if self.mode.keeps_copies and (self.mode.sharded or not self.weights[0].requires_grad):
            self._store(matrix)
        return matrix

    def _store(self, matrix: Tensor) -> None:
        for layer, part in zip(self.layers, matrix.split(self.widths), strict=True):
            layer.weight.data = layer.oriented(part)

    def _fold(self, out: Tensor | None) -> Tensor:
        self.plain()  # rounds the frozen weights, so that an adapter that changes nothing gives exactly the reference
        return prepacked(self._joined(out, adapter=True))

    def _joined(self, out: Tensor | None, *, adapter: bool) -> Tensor:
        first, value = self.layers[0], partial(Linear.value, dtype=self.mode.dtype, adapter=adapter)
        if out is None:
            if len(self.layers) == 1:
                return first.oriented(value(first))
            out = first.weight.new_empty(sum(self.widths), first.inputs, dtype=self.mode.dtype)
        elif out.data_ptr() == first.weight.data_ptr():  # in fp32, a lone layer's weight serves as it is
            return out
        for layer, part in zip(self.layers, out.split(self.widths), strict=True):
            value(layer, out=layer.oriented(part))
        return out

    def _up(self, out: Tensor | None) -> Tensor:
        return torch.block_diag(*self.factors[1::2]).mul_(self.layers[0].scaling).to(self.mode.dtype)


class _Project(torch.autograd.Function):
    """Multiplies by the copies, and sends the gradient to the weights, biases and LoRA factors behind them."""

    @staticmethod
    def forward(ctx: Any, projection: Projection, activation: Activation | None, inputs: Tensor, *_: Tensor) -> Tensor:
        ctx.projection, ctx.activation, ctx.adapter = projection, activation, projection.mode.adapter
        ctx.save_for_backward(inputs)
        # Detached, since Falcon adds to the output in place, which autograd refuses for a view made in here.
        return projection.multiply(inputs, activation).detach()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (inputs,), projection, grad = ctx.saved_tensors, ctx.projection, grads[0].flatten(0, -2).contiguous()
        adapted, trains = ctx.adapter and projection.factors, ctx.needs_input_grad[3]
        rows, rows_grad = inputs.flatten(0, -2), linear(grad, projection.plain().T)
        if adapted:
            inner_grad = linear(grad, projection.up().T)
            rows_grad.addmm_(inner_grad, projection.down())
        if ctx.activation:
            rows, rows_grad = projection.mode.compiler.run(gate_backward, rows, rows_grad, ctx.activation)
        untrained = [None] * (len(projection.weights) + len(projection.biases))
        own_grads = _own_grads(projection, rows, grad) if trains else untrained
        factor_grads = _factor_grads(projection, rows, grad, inner_grad) if adapted else ()
        return None, None, rows_grad.view(inputs.shape), *own_grads, *factor_grads


def _own_grads(projection: Projection, rows: Tensor, grad: Tensor) -> Sequence[Tensor | None]:
    """For the weights, in their own layout, which saves a transposing copy; and then for the biases."""
    layers, widths = projection.layers, projection.widths
    whole = linear(rows.T, grad.T).T if layers[0].transposed else linear(grad.T, rows.T)
    weight_grads = [layer.oriented(part) for layer, part in zip(layers, whole.split(widths), strict=True)]
    return [*weight_grads, *(grad.sum(0, dtype=torch.float32).split(widths) if projection.biases else ())]


def _factor_grads(projection: Projection, rows: Tensor, grad: Tensor, inner_grad: Tensor) -> list[Tensor]:
    """For each layer's down and up matrix in turn."""
    count, scaling = len(projection.layers), projection.layers[0].scaling
    down_grads = linear(inner_grad.T, rows.T).float().chunk(count)
    up_grads = linear(linear(rows, projection.down()).T, grad.T).float().mul_(scaling).T.split(projection.widths)
    blocks = (band.chunk(count, 1)[index] for index, band in enumerate(up_grads))
    return [each for pair in zip(down_grads, blocks, strict=True) for each in pair]
