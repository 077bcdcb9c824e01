"""The middle of a gated MLP: activation(gates) × values, where gates and values lie side by side."""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

Activation = Literal["silu", "gelu"]  # GELU in its tanh form


def gate(both: Tensor, activation: Activation) -> Tensor:
    """[..., width] from [..., 2 × width]."""
    gates, values = both.chunk(2, -1)
    return _activated(gates, activation).mul_(values)


def gate_backward(both: Tensor, grad: Tensor, activation: Activation) -> tuple[Tensor, Tensor]:
    """The gate's result, computed again so that it need not be stored, and the gradient of `both`."""
    gates, values = both.chunk(2, -1)
    activated = _activated(gates, activation)
    if activation == "silu":
        gates_grad = torch.ops.aten.silu_backward(grad * values, gates)
    else:
        gates_grad = torch.ops.aten.gelu_backward(grad * values, gates, approximate="tanh")
    both_grad = torch.cat([gates_grad, grad * activated], -1)
    return activated.mul_(values), both_grad


def _activated(gates: Tensor, activation: Activation) -> Tensor:
    return F.silu(gates) if activation == "silu" else F.gelu(gates, approximate="tanh")
