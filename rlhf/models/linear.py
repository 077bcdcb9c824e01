"""The parameters of one linear layer, whatever class holds them."""

from typing import Any

from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from transformers.models.falcon.modeling_falcon import FalconLinear
from transformers.pytorch_utils import Conv1D

from rlhf.models.products import product

LINEAR_TYPES = (nn.Linear, Conv1D, FalconLinear)  # other subclasses of Linear compute something else


def is_linear(module: nn.Module | None) -> bool:
    return isinstance(module, LoraLayer) or type(module) in LINEAR_TYPES


class Linear:
    """`factors` are LoRA's down and up matrices, or empty."""

    def __init__(self, module: Any) -> None:
        base = module.get_base_layer() if isinstance(module, LoraLayer) else module
        self.weight, self.bias, self._transposed = base.weight, base.bias, isinstance(base, Conv1D)
        self.width = len(self.oriented(self.weight))
        self.factors: tuple[Tensor, ...] = ()
        self.scaling = 0.0
        if isinstance(module, LoraLayer):
            self.factors = (module.lora_A["default"].weight, module.lora_B["default"].weight)
            self.scaling = module.scaling["default"]

    def oriented(self, weight: Tensor) -> Tensor:
        """Between the stored layout and [out, in]: GPT-2's Conv1D keeps its weight transposed."""
        return weight.T if self._transposed else weight

    def change(self) -> Tensor:
        """[out, in] in fp32: what LoRA adds to the weight."""
        down, up = self.factors
        return product(up * self.scaling, down.T)

    def merged(self) -> Tensor:
        """[out, in] in fp32, with LoRA folded in."""
        return self.change().add_(self.oriented(self.weight))
