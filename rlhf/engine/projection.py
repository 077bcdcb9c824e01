"""Linear layers that cost one matrix product, with or without LoRA."""

from dataclasses import dataclass
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from rlhf.engine.products import Derived, packed, product

LINEAR_TYPES = (nn.Linear, Conv1D)


@dataclass
class Mode:
    """The switches that all layers of one model share."""

    dtype: torch.dtype = torch.float32
    adapter: bool = True


class Projection:
    """Stands in for the `forward` of a linear layer, or of peft's LoRA layer around one.

    LoRA is folded into a copy of the weight once an update. The frozen weight is never written to.
    """

    def __init__(self, layer: Any, mode: Mode) -> None:
        self.mode = mode
        self.base = layer.get_base_layer() if isinstance(layer, LoraLayer) else layer
        self.factors: tuple[Tensor, ...] = ()
        self.scaling = 0.0
        if isinstance(layer, LoraLayer):
            self.factors = (layer.lora_A["default"].weight, layer.lora_B["default"].weight)
            self.scaling = layer.scaling["default"]
        self._weight, self._bias = self.base.weight, self.base.bias
        self._plain = Derived([self._weight], lambda dtype: self.oriented(self._weight.detach()).to(dtype))
        self._folded = Derived([self._weight, *self.factors], lambda dtype: self.merged().to(dtype))
        self._packed: Tensor | None = None

    def oriented(self, weight: Tensor) -> Tensor:
        """Between the stored layout and [out, in]: GPT-2's Conv1D keeps its weight transposed."""
        return weight.T if isinstance(self.base, Conv1D) else weight

    def merged(self) -> Tensor:
        """[out, in] in fp32, with LoRA folded in."""
        down, up = self.factors
        merged = self.oriented(self._weight).to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        return merged.addmm_(up, down, alpha=self.scaling)

    def matrix(self) -> Tensor:
        return (self._folded if self.factors and self.mode.adapter else self._plain)(self.mode.dtype)

    def pack(self, rows: int | None) -> None:
        """Fixes the weight for decoding `rows` rows at a time, until called with None."""
        self._packed = None if rows is None else packed(self.matrix(), rows)

    def __call__(self, inputs: Tensor) -> Tensor:
        inputs = inputs.to(self.mode.dtype)
        bias = None if self._bias is None else self._bias.to(self.mode.dtype)
        if self._packed is not None:
            return product(inputs, self._packed, bias)
        if not torch.is_grad_enabled():
            return product(inputs, self.matrix(), bias)
        factors = self.factors if self.mode.adapter else ()
        return _Project.apply(inputs, self.matrix(), bias, self.scaling, self.oriented(self._weight), *factors)


class _Project(torch.autograd.Function):
    """Multiplies by `matrix`, and sends the gradient to the `weight` or LoRA factors that it was made from."""

    @staticmethod
    def forward(
        ctx: Any,
        inputs: Tensor,
        matrix: Tensor,
        bias: Tensor | None,
        scaling: float,
        weight: Tensor,
        *factors: Tensor,
    ) -> Tensor:
        ctx.scaling, ctx.transposed = scaling, not weight.is_contiguous()
        ctx.save_for_backward(inputs, matrix, *factors)
        return product(inputs, matrix, bias)

    @staticmethod
    def backward(ctx: Any, *output_grads: Tensor) -> tuple[Tensor | None, ...]:
        inputs, matrix, *factors = ctx.saved_tensors
        rows, grad = inputs.flatten(0, -2), output_grads[0].flatten(0, -2).contiguous()
        wants_inputs, _, wants_bias, _, wants_weight = ctx.needs_input_grad[:5]
        weight_grad = None
        if wants_weight:
            weight_grad = product(rows.T, grad.T).T if ctx.transposed else product(grad.T, rows.T)
        factor_grads = []
        if factors:
            down, up = (factor.to(grad.dtype) for factor in factors)
            factor_grads = [
                product(product(grad, up.T).T, rows.T).float().mul_(ctx.scaling),
                product(product(rows, down).T, grad.T).T.float().mul_(ctx.scaling),
            ]
        inputs_grad = product(grad, matrix.T).view(inputs.shape) if wants_inputs else None
        return inputs_grad, None, grad.sum(0) if wants_bias else None, None, weight_grad, *factor_grads


def install_projections(body: nn.Module, mode: Mode) -> list[Projection]:
    """Reroutes every linear layer under `body`. The modules and their parameters stay as they are."""
    projections = []
    for layer in body.children():
        if isinstance(layer, LoraLayer) or type(layer) in LINEAR_TYPES:
            projections.append(Projection(layer, mode))
            layer.forward = projections[-1]
        else:
            projections += install_projections(layer, mode)
    return projections
