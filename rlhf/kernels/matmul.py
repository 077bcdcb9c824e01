"""Matrix multiplication by the fastest route that the hardware has."""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from rlhf.kernels import private

# Below this many multiplications, a call into oneDNN costs more than it saves.
_WORTH_ONEDNN = 2**20
_WORTH_PREPACKING = 1024  # rows, for a weight that is used once


@cache
def has_bf16(device: torch.device) -> bool:
    """Whether bf16 runs in hardware. Emulated, it is several times slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    capabilities = torch.cpu.get_capabilities()
    return device.type == "cpu" and any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16"))


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """inputs [..., in] times weight [out, in] transposed, plus bias. Not for autograd."""
    rows = inputs.numel() // inputs.shape[-1]
    if rows >= _WORTH_PREPACKING and not weight.is_mkldnn and weight.is_contiguous():
        weight = prepacked(weight)
    if weight.is_mkldnn or (weight.dtype == torch.float32 and _suits_onednn(weight, rows)):
        return private.onednn_linear(inputs, weight, bias)
    return F.linear(inputs, weight, bias)


def prepacked(weight: Tensor) -> Tensor:
    """`weight` in oneDNN's own layout, where that multiplies faster. The result is good for `linear` alone."""
    return private.onednn_pack(weight.contiguous()) if _suits_onednn(weight, 16) and not weight.is_mkldnn else weight


def _suits_onednn(weight: Tensor, rows: int) -> bool:
    usable = private.HAS_ONEDNN and weight.is_cpu and (weight.dtype == torch.float32 or has_bf16(weight.device))
    return usable and rows * weight.numel() >= _WORTH_ONEDNN
