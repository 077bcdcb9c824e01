"""Linear layers that cost one matrix product, with or without LoRA."""

from dataclasses import dataclass
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from rlhf.engine.products import Derived, packed, product, rounded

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
        self._plain = Derived([self._weight], lambda dtype: self.oriented(rounded(self._weight.detach(), dtype)))
        self._folded = Derived([self._weight, *self.factors], self._fold)
        self._fixed: tuple[Tensor, Tensor | None] | None = None

    def oriented(self, weight: Tensor) -> Tensor:
        """Between the stored layout and [out, in]: GPT-2's Conv1D keeps its weight transposed."""
        return weight.T if isinstance(self.base, Conv1D) else weight

    def plain(self) -> Tensor:
        """[out, in] in the compute type, without LoRA. No copy is made if the weight is stored in that type."""
        return self._plain(self.mode.dtype)

    def merged(self) -> Tensor:
        """[out, in] in fp32, with LoRA folded in."""
        return self._change().add_(self.oriented(self._weight))

    def _change(self) -> Tensor:
        down, up = self.factors
        return product(up * self.scaling, down.T)

    def _fold(self, dtype: torch.dtype) -> Tensor:
        # Onto the rounded weight, so that an adapter that changes nothing gives exactly the reference.
        return packed(rounded(self._change().add_(self.plain()), dtype))

    def _operands(self) -> tuple[Tensor, Tensor | None]:
        matrix = self._folded(self.mode.dtype) if self.factors and self.mode.adapter else self.plain()
        return matrix, None if self._bias is None else self._bias.to(self.mode.dtype)

    def fix(self, fixed: bool) -> None:
        """While decoding, the same operands serve many small products: they are packed, and not looked at again."""
        self._fixed = None
        if fixed:
            matrix, bias = self._operands()
            self._fixed = packed(matrix), bias

    def __call__(self, inputs: Tensor) -> Tensor:
        inputs = inputs.to(self.mode.dtype)
        matrix, bias = self._fixed or self._operands()
        if not torch.is_grad_enabled():
            return product(inputs, matrix, bias)
        factors = self.factors if self.mode.adapter else ()
        return _Project.apply(self, matrix, inputs, bias, self.oriented(self._weight), *factors)


class _Project(torch.autograd.Function):
    """Multiplies by the prepared matrix, and sends the gradient to the weight or LoRA factors behind it."""

    @staticmethod
    def forward(
        ctx: Any,
        projection: Projection,
        matrix: Tensor,
        inputs: Tensor,
        bias: Tensor | None,
        weight: Tensor,
        *factors: Tensor,
    ) -> Tensor:
        ctx.projection = projection
        ctx.save_for_backward(inputs, *factors)
        return product(inputs, matrix, bias)

    @staticmethod
    def backward(ctx: Any, *output_grads: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, *factors), plain = ctx.saved_tensors, ctx.projection.plain()
        rows, grad = inputs.flatten(0, -2), output_grads[0].flatten(0, -2).contiguous()
        wants_inputs, wants_bias, wants_weight = ctx.needs_input_grad[2:5]
        rows_grad = product(grad, plain.T) if wants_inputs else None
        weight_grad, factor_grads = None, []
        if wants_weight:  # in the weight's own layout, which saves a transposing copy
            weight_grad = product(grad.T, rows.T) if plain.is_contiguous() else product(rows.T, grad.T).T
        if factors:
            down, up = (factor.to(grad.dtype) for factor in factors)
            inner, inner_grad = product(rows, down), product(grad, up.T).mul_(ctx.projection.scaling)
            factor_grads = [product(inner_grad.T, rows.T), product(inner.mul_(ctx.projection.scaling).T, grad.T).T]
            if rows_grad is not None:
                rows_grad.addmm_(inner_grad, down)
        inputs_grad = None if rows_grad is None else rows_grad.view(inputs.shape)
        return None, None, inputs_grad, grad.sum(0) if wants_bias else None, weight_grad, *factor_grads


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
