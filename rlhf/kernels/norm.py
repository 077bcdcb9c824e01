"""RMSNorm in fewer passes over memory than transformers takes."""

from typing import Any

import torch
from torch import Tensor

from rlhf.kernels.compiler import Compiler


def rms_norm(inputs: Tensor, gain: Tensor, eps: Tensor, dtype: torch.dtype, compiler: Compiler) -> Tensor:
    """inputs / sqrt(mean(inputs²) + eps) × gain over the last dimension, computed in fp32 and given in `dtype`."""
    if torch.is_grad_enabled():
        return _RMSNorm.apply(inputs, gain, eps, dtype, compiler)
    return compiler.run(_forward, inputs, gain, eps, dtype, False)[0]


def _forward(inputs: Tensor, gain: Tensor, eps: Tensor, dtype: torch.dtype, saves: bool) -> tuple[Tensor, ...]:
    norms = torch.linalg.vector_norm(inputs, dim=-1, keepdim=True, dtype=torch.float32)
    scales = torch.addcmul(eps, norms, norms, value=1 / inputs.shape[-1]).rsqrt_()
    unit = inputs * scales
    saved = (unit.to(dtype, copy=True), scales) if saves else ()
    return unit.mul_(gain).to(dtype), *saved


def _backward(grad: Tensor, unit: Tensor, scales: Tensor, gain: Tensor, trains: bool) -> tuple[Tensor, Tensor | None]:
    unit, grad = unit.float(), grad.to(torch.float32, copy=True)
    along = grad * unit
    gain_grad = along.flatten(0, -2).sum(0) if trains else None
    radial = along.mul_(gain).sum(-1, keepdim=True) / -unit.shape[-1]
    return grad.mul_(gain).addcmul_(unit, radial).mul_(scales), gain_grad


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, gain: Tensor, eps: Tensor, dtype: torch.dtype, compiler: Compiler) -> Tensor:
        outputs, *saved = compiler.run(_forward, inputs, gain, eps, dtype, True)
        ctx.compiler = compiler
        ctx.save_for_backward(*saved, gain)
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return *ctx.compiler.run(_backward, grads[0], *ctx.saved_tensors, ctx.needs_input_grad[1]), None, None, None
