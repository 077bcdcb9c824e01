"""Matrix products by the fastest route that the hardware has, and copies of weights made for them."""

from collections.abc import Callable, Sequence
from functools import cache, lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor

from rlhf.models import private

# Below this many multiplications, a call into oneDNN costs more than it saves.
_WORTH_ONEDNN = 2**20


@cache
def has_bf16(device: torch.device) -> bool:
    """Whether bf16 runs in hardware. Emulated, it is several times slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    capabilities = torch.cpu.get_capabilities()
    return device.type == "cpu" and any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16"))


def product(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """inputs [..., in] times weight [out, in] transposed, plus bias. Not for autograd."""
    if weight.is_mkldnn:
        return private.onednn_linear(inputs, weight, bias)
    if weight.dtype == torch.float32 and _suits_onednn(weight, inputs.numel() // inputs.shape[-1]):
        return private.onednn_linear(inputs, weight, bias)
    return F.linear(inputs, weight, bias)


def packed(weight: Tensor) -> Tensor:
    """`weight` in the layout that multiplies fastest. The result is good for `product` and nothing else."""
    return private.onednn_pack(weight.contiguous()) if _suits_onednn(weight, 16) and not weight.is_mkldnn else weight


def _suits_onednn(weight: Tensor, rows: int) -> bool:
    usable = private.HAS_ONEDNN and weight.is_cpu and (weight.dtype == torch.float32 or has_bf16(weight.device))
    return usable and rows * weight.numel() >= _WORTH_ONEDNN


def rounded(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """A weight in the compute type, rounded up or down at random so that it is right on average.

    Most checkpoints hold bf16 values. Rounded to the nearest, every small update to one would vanish, and
    the model in training would not be the one exported. The random numbers are fixed, so results repeat.
    """
    if weight.dtype == dtype or dtype != torch.bfloat16:
        return weight.to(dtype)
    bits = weight.contiguous().view(torch.int32) + _dither(weight.shape, weight.device)
    return bits.bitwise_right_shift_(16).to(torch.int16).view(torch.bfloat16)


@lru_cache(maxsize=16)
def _dither(shape: torch.Size, device: torch.device) -> Tensor:
    """Uniform over the 16 bits that bf16 drops."""
    return torch.randint(2**16, shape, dtype=torch.int32, generator=torch.Generator().manual_seed(0)).to(device)


class Derived:
    """A tensor computed from some parameters, and computed again only after one of them changes."""

    def __init__(self, sources: Sequence[Tensor], compute: Callable[[torch.dtype], Tensor]) -> None:
        self._sources, self._compute = sources, compute
        self.forget()

    def forget(self) -> None:
        self._stamp: tuple[object, ...] = ()
        self._value = torch.empty(0)

    def __call__(self, dtype: torch.dtype) -> Tensor:
        stamp = (dtype, *map(private.version, self._sources))
        if stamp != self._stamp:
            self.forget()
            with torch.no_grad(), torch.autocast(self._sources[0].device.type, enabled=False):
                self._value, self._stamp = self._compute(dtype), stamp
        return self._value
