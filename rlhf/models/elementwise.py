"""Norms and gates that transformers spells out step by step, in fewer passes over memory.

Each family has its own classes, so a trial on each module decides whether it has the form that is sped up.
"""

from collections.abc import Mapping
from functools import partial
from inspect import signature
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.activations import NewGELUActivation

from rlhf.models.projection import Mode, Projection
from rlhf.models.rotation import install_rotation


@torch.no_grad()
def install_elementwise(body: nn.Module, mode: Mode, projections: Mapping[nn.Module, Projection]) -> None:
    for module in body.modules():
        if isinstance(module, NewGELUActivation):
            module.forward = partial(F.gelu, approximate="tanh")
        elif type(module).__name__.endswith("RMSNorm"):
            _install_norm(module, mode)
        elif type(module).__name__.endswith("RotaryEmbedding"):
            module.register_forward_hook(partial(_angles_in_compute_type, mode))
        elif type(module).__name__.endswith("MLP"):
            _install_gate(module, projections)
        elif type(module).__name__.endswith("Attention"):
            install_rotation(module)


def _angles_in_compute_type(mode: Mode, module: nn.Module, inputs: object, angles: object) -> object:
    """Cosines in fp32 would turn queries and keys to fp32 and back, in every layer."""
    return tuple(part.to(mode.dtype) for part in angles) if isinstance(angles, tuple) else angles


def _install_gate(module: Any, projections: Mapping[nn.Module, Projection]) -> None:
    """A gated MLP stores four wide tensors for the backward pass, and needs two."""
    parts = dict(module.named_children())
    widen = projections.get(parts.get("gate_up_proj") or parts.get("gate_proj", module))
    narrow = projections.get(parts.get("down_proj", module))
    activation = parts.get("act_fn") or parts.get("activation_fn")
    if not (widen and narrow and activation) or [*activation.parameters()]:
        return
    if sum(widen.widths) != 2 * narrow.weights[0].shape[1] or len(signature(module.forward).parameters) > 1:
        return

    def gated(both: Tensor) -> Tensor:
        gates, values = both.chunk(2, -1)
        opened = activation.forward(gates)
        return opened * values if torch.is_grad_enabled() else opened.mul_(values)

    def fast(inputs: Tensor) -> Tensor:
        return narrow(widen(inputs), gated)

    # Large, so that any clamp or sparsity of the module's own shows.
    trial = 100 * _trial(narrow.widths[0], narrow.weights[0].device)
    if torch.equal(fast(trial), module(trial)):
        module.forward = fast


def _install_norm(module: Any, mode: Mode) -> None:
    """Gemma's gain is 1 + weight."""
    weight = getattr(module, "weight", None)
    eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    if weight is None or weight.dim() != 1 or eps is None:
        return
    trial = _trial(len(weight), weight.device)
    for offset in (0.0, 1.0):
        fast = partial(_rms_norm, weight, offset, torch.tensor(eps, device=weight.device), mode)
        if torch.allclose(fast(trial), module(trial), rtol=1e-5, atol=1e-6):
            module.forward = fast
            return


def _trial(width: int, device: torch.device) -> Tensor:
    return torch.linspace(-1, 3, width, device=device)[None, None]


def _rms_norm(weight: Tensor, offset: float, eps: Tensor, mode: Mode, inputs: Tensor) -> Tensor:
    gain = weight + offset if offset else weight
    if torch.is_grad_enabled():
        return _RMSNorm.apply(inputs, gain, eps, mode.dtype)
    return _normalised(inputs, eps)[0].mul_(gain).to(mode.dtype)


def _normalised(inputs: Tensor, eps: Tensor) -> tuple[Tensor, Tensor]:
    norms = torch.linalg.vector_norm(inputs, dim=-1, keepdim=True, dtype=torch.float32)
    scales = torch.addcmul(eps, norms, norms, value=1 / inputs.shape[-1]).rsqrt_()
    return inputs * scales, scales


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, gain: Tensor, eps: Tensor, dtype: torch.dtype) -> Tensor:
        unit, scales = _normalised(inputs, eps)
        ctx.save_for_backward(unit.to(dtype, copy=True), scales, gain)
        return unit.mul_(gain).to(dtype)

    @staticmethod
    def backward(ctx: Any, *output_grads: Tensor) -> tuple[Tensor | None, ...]:
        unit, scales, gain = ctx.saved_tensors
        unit, grad = unit.float(), output_grads[0].to(torch.float32, copy=True)
        along = (grad * unit).flatten(0, -2)
        gain_grad = along.sum(0) if ctx.needs_input_grad[1] else None
        radial = (along @ gain).view_as(scales) / -unit.shape[-1]
        return grad.mul_(gain).addcmul_(unit, radial).mul_(scales), gain_grad, None, None
