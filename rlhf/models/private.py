"""Every use of an API that its library does not promise to keep. tests/engine/test_private.py watches them."""

import os
import platform
from contextlib import AbstractContextManager
from typing import Any
from unittest.mock import patch

import torch
from safetensors import safe_open
from torch import Tensor, nn

HAS_ONEDNN = torch.backends.mkldnn.is_available() and platform.machine().lower() in ("x86_64", "amd64")
_TYPICAL_ROWS = 256

# oneDNN and PyTorch's wrapper of it each keep kernels for 1024 shapes, and read these on first use. Packed rows
# seldom repeat a shape, so over a run the stale kernels, and the holes between them, would double the memory.
for _capacity in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
    os.environ.setdefault(_capacity, "64")


def onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear` without autograd. PyTorch gives fp32 products to MKL, which is half as fast on AMD."""
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


def onednn_pack(weight: Tensor) -> Tensor:
    """The weight in oneDNN's own layout, which saves a reordering in each product."""
    return torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_ROWS)


def writable_split(tensor: Tensor, widths: list[int]) -> tuple[Tensor, ...]:
    """Splits the last dimension. Autograd refuses writes to the parts that `split` gives, and OLMo clamps them."""
    return tensor.unsafe_split_with_sizes(widths, -1)


def version(tensor: Tensor) -> int:
    """A number that changes when the tensor is written to."""
    return tensor._version


def kernel_functions(module: nn.Module) -> dict[str, nn.Module]:
    """The functions that transformers lets be replaced for one module alone, by name."""
    return getattr(module, "_kernel_funcs", {})


def unmapped_files() -> AbstractContextManager[Any]:
    """Has transformers read weights one by one. A mapped file would stay in memory beside the converted weights."""

    def opened(*arguments: Any, **options: Any) -> Any:
        return safe_open(*arguments, **options | {"backend": "pread"})

    return patch("transformers.modeling_utils.safe_open", opened, create=True)


def attention_name(config: object) -> str:
    return config._attn_implementation  # type: ignore[attr-defined]
