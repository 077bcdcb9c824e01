"""Norms and activations that transformers spells out step by step, in fewer passes over memory."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.activations import NewGELUActivation

from rlhf.engine.projection import Mode


def install_elementwise(body: nn.Module, mode: Mode) -> None:
    for module in body.modules():
        if isinstance(module, NewGELUActivation):
            module.forward = partial(F.gelu, approximate="tanh")
        elif type(module).__name__.endswith("RMSNorm"):
            _install_norm(module, mode)


@torch.no_grad()
def _install_norm(module: Any, mode: Mode) -> None:
    """Each family has its own class, so a trial decides which form it has. Gemma's gain is 1 + weight."""
    weight = getattr(module, "weight", None)
    eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    if weight is None or weight.dim() != 1 or eps is None:
        return
    trial = torch.linspace(-1, 3, len(weight), device=weight.device)[None, None]
    for offset in (0.0, 1.0):
        fast = partial(_rms_norm, weight, offset, eps, mode)
        if torch.allclose(fast(trial), module(trial), rtol=1e-5, atol=1e-6):
            module.forward = fast
            return


def _rms_norm(weight: Tensor, offset: float, eps: float, mode: Mode, inputs: Tensor) -> Tensor:
    gain = weight + offset if offset else weight
    if torch.is_grad_enabled():
        return _RMSNorm.apply(inputs, gain, eps, mode.dtype)
    return _normalised(inputs, eps)[0].mul_(gain).to(mode.dtype)


def _normalised(inputs: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    norms = torch.linalg.vector_norm(inputs, dim=-1, keepdim=True, dtype=torch.float32)
    scales = norms.square_().div_(inputs.shape[-1]).add_(eps).rsqrt_()
    return inputs * scales, scales


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, gain: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
        unit, scales = _normalised(inputs, eps)
        ctx.save_for_backward(unit.to(dtype), scales, gain)
        return (unit * gain).to(dtype)

    @staticmethod
    def backward(ctx: Any, *output_grads: Tensor) -> tuple[Tensor | None, ...]:
        unit, scales, gain = ctx.saved_tensors
        unit, grad = unit.float(), output_grads[0].float()
        along = (grad * unit).flatten(0, -2)
        gain_grad = along.sum(0) if ctx.needs_input_grad[1] else None
        radial = (along @ gain).view_as(scales) / -unit.shape[-1]
        return (grad * gain).addcmul_(unit, radial).mul_(scales), gain_grad, None, None
