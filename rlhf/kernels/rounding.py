"""Rounds weights to 16 bits with a fixed dither, so that small updates survive.

Most checkpoints hold bf16 values. Rounded to the nearest, every small update to one would vanish. Here a weight goes
up or down at random, and is right on average. The random numbers depend on the shape alone, so the sampler, the
trainer, the reference and the export all round alike.
"""

from functools import lru_cache

import torch
from torch import Tensor


def rounded(weight: Tensor, dtype: torch.dtype, out: Tensor | None = None) -> Tensor:
    """`weight` in `dtype`, written to `out` if that is given."""
    if dtype not in (weight.dtype, torch.float32):
        bits, dither = weight.float().contiguous().view(torch.int32), _dither(weight.shape, weight.device)
        dropped = 16 if dtype == torch.bfloat16 else 13  # bits of an fp32 mantissa
        bits = bits + (dither if dropped == 16 else dither >> (16 - dropped))
        weight = bits.bitwise_and_(-1 << dropped).view(torch.float32)
    return weight.to(dtype) if out is None else out.copy_(weight)


@lru_cache(maxsize=16)
def _dither(shape: torch.Size, device: torch.device) -> Tensor:
    """Uniform over 16 bits."""
    generator = torch.Generator().manual_seed(0)
    return torch.randint(2**16, shape, dtype=torch.int32, generator=generator, device="cpu").to(device)
