"""Rotary position embeddings in two passes over memory. Transformers takes five, and more for the gradient."""

from typing import Any

import torch
from torch import Tensor

from rlhf.kernels.compiler import Compiler


def rope(queries: Tensor, keys: Tensor, cos: Tensor, sin: Tensor, compiler: Compiler) -> tuple[Tensor, ...]:
    """Queries and keys are [rows, heads, tokens, size]; cosines and sines [rows, tokens, size]."""
    if torch.is_grad_enabled():
        return _Rope.apply(queries, keys, cos, sin, compiler)
    return compiler.run(_rotate, queries, keys, cos, sin, False)


def _rotate(queries: Tensor, keys: Tensor, cos: Tensor, sin: Tensor, backward: bool) -> tuple[Tensor, ...]:
    cos, (first_sin, second_sin) = cos.unsqueeze(1), sin.unsqueeze(1).chunk(2, -1)
    if backward:
        first_sin, second_sin = -second_sin, -first_sin
    results = queries * cos, keys * cos
    for states, result in zip((queries, keys), results, strict=True):
        (first, second), (new_first, new_second) = states.chunk(2, -1), result.chunk(2, -1)
        new_first.addcmul_(second, first_sin, value=-1)
        new_second.addcmul_(first, second_sin)
    return results


class _Rope(torch.autograd.Function):
    """The gradient is rotated back."""

    @staticmethod
    def forward(ctx: Any, queries: Tensor, keys: Tensor, cos: Tensor, sin: Tensor, compiler: Compiler) -> Any:
        ctx.compiler = compiler
        ctx.save_for_backward(cos, sin)
        return compiler.run(_rotate, queries, keys, cos, sin, False)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return *ctx.compiler.run(_rotate, *grads, *ctx.saved_tensors, True), None, None, None
