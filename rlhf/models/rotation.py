"""Rotary positions in two passes over memory. Transformers takes five, and more for the gradient."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from rlhf.models import private

_NAME = "rotary_pos_emb"


def install_rotation(attention: nn.Module) -> None:
    """A family that pairs the features in another way keeps its own function."""
    functions = private.kernel_functions(attention)
    if _NAME in functions:
        fast, angles = Rotation(functions[_NAME]), torch.linspace(-1, 3, 48).view(2, 1, 3, 8)
        trial = *angles.flip(0).unsqueeze(2), *angles
        with suppress(RuntimeError):  # gpt-oss takes each angle once, not twice
            if torch.allclose(torch.cat(fast(*trial)), torch.cat(fast.stock(*trial)), atol=1e-5):
                functions[_NAME] = fast


class Rotation(nn.Module):
    def __init__(self, stock: nn.Module) -> None:
        super().__init__()
        self.stock = stock

    def forward(self, queries: Tensor, keys: Tensor, cos: Tensor, sin: Tensor, *more: Any, **options: Any) -> Any:
        """Queries and keys are [rows, heads, tokens, size]; cosines and sines [rows, tokens, size]."""
        if more or options or queries.shape[-1] != cos.shape[-1]:
            return self.stock(queries, keys, cos, sin, *more, **options)
        angles = cos.unsqueeze(1), *sin.unsqueeze(1).chunk(2, -1)
        turn = _Turn.apply if torch.is_grad_enabled() else _turned
        return turn(queries, *angles), turn(keys, *angles)


def _turned(states: Tensor, cos: Tensor, first_sin: Tensor, second_sin: Tensor) -> Tensor:
    turned = states * cos
    (first, second), (new_first, new_second) = states.chunk(2, -1), turned.chunk(2, -1)
    new_first.addcmul_(second, first_sin, value=-1)
    new_second.addcmul_(first, second_sin)
    return turned


class _Turn(torch.autograd.Function):
    """The gradient is turned back."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, *angles: Tensor) -> Tensor:
        ctx.save_for_backward(*angles)
        return _turned(states, *angles)

    @staticmethod
    def backward(ctx: Any, *output_grads: Tensor) -> tuple[Tensor | None, ...]:
        cos, first_sin, second_sin = ctx.saved_tensors
        return _turned(output_grads[0], cos, -second_sin, -first_sin), None, None, None
