"""The parameters of one linear layer, whatever class holds them."""

from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from transformers.models.falcon.modeling_falcon import FalconLinear
from transformers.pytorch_utils import Conv1D

from rlhf.kernels.matmul import linear
from rlhf.kernels.rounding import rounded

LINEAR_TYPES = (nn.Linear, Conv1D, FalconLinear)  # other subclasses of Linear compute something else


class Linear:
    """`factors` are LoRA's down and up matrices, or empty."""

    def __init__(self, module: Any) -> None:
        base = module.get_base_layer() if isinstance(module, LoraLayer) else module
        self.weight, self.bias, self.transposed = base.weight, base.bias, isinstance(base, Conv1D)
        self.outputs, self.inputs = self.oriented(self.weight).shape
        self.factors: tuple[Tensor, ...] = ()
        self.scaling = 0.0
        if isinstance(module, LoraLayer):
            self.factors = (module.lora_A["default"].weight, module.lora_B["default"].weight)
            self.scaling = module.scaling["default"]

    def oriented(self, weight: Tensor) -> Tensor:
        """Between the stored layout and [out, in]: GPT-2's Conv1D keeps its weight transposed."""
        return weight.T if self.transposed else weight

    def value(self, dtype: torch.dtype, *, adapter: bool, out: Tensor | None = None) -> Tensor:
        """The weight in its stored layout, rounded to `dtype`. With `adapter`, LoRA is folded in."""
        weight = self.weight.detach()
        if adapter and self.factors:
            down, up = self.factors[0], self.factors[1] * self.scaling
            weight = (linear(down.T, up) if self.transposed else linear(up, down.T)).add_(weight)
        return rounded(weight, dtype, out)


def linear_layers(parent: nn.Module) -> dict[nn.Module, Linear]:
    """By the module that the model calls, in the model's order."""
    layers = {}
    for module in parent.children():
        if isinstance(module, LoraLayer) or type(module) in LINEAR_TYPES:
            layers[module] = Linear(module)
        else:
            layers |= linear_layers(module)
    return layers
