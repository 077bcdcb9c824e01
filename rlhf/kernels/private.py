"""Every use of an API that its library does not promise to keep. tests/kernels/test_private.py watches them."""

import platform
from contextlib import AbstractContextManager
from typing import Any
from unittest.mock import patch

import torch
from safetensors import safe_open
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode as DispatchMode
from torch.utils._pytree import tree_map

__all__ = ["DispatchMode", "tree_map"]

HAS_ONEDNN = torch.backends.mkldnn.is_available() and platform.machine().lower() in ("x86_64", "amd64")
HAS_FBGEMM = "fbgemm" in torch.backends.quantized.supported_engines  # which has the fast `embedding_bag`
_TYPICAL_ROWS = 256


def onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear` without autograd. PyTorch gives fp32 products to MKL, which is half as fast on AMD."""
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


def onednn_pack(weight: Tensor) -> Tensor:
    """The weight in oneDNN's own layout, which saves a reordering in each product."""
    return torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_ROWS)


def flash_attention(
    states: tuple[Tensor, Tensor, Tensor],
    bounds: tuple[Tensor, Tensor],
    longest: tuple[int, int],
    scale: float,
    window: int | None,
) -> Tensor:
    """Causal attention over sequences laid end to end, with autograd. A sequence's last query sees its last key.

    `states` are queries, keys and values, [tokens, heads, size]. `bounds` and `longest` describe the sequences of
    queries and of keys. `torch.nn.attention.varlen` wraps the same operator, with arguments that vary by release.
    """
    limits = {"window_size_left": window - 1, "window_size_right": 0} if window else {}
    dropout, causal, debug = 0.0, True, False
    operator = torch.ops.aten._flash_attention_forward
    return operator(*states, *bounds, *longest, dropout, causal, debug, scale=scale, **limits)[0]


def allow_variants(count: int) -> AbstractContextManager[Any]:
    """Past its limit of 8, the compiler runs a function's further types and widths uncompiled."""
    return torch._dynamo.config.patch(recompile_limit=count)


def leave_sizes_open(tensor: Tensor) -> None:
    """Asks the compiler for code that takes any size in all but the last dimension."""
    torch._dynamo.maybe_mark_dynamic(tensor, list(range(tensor.dim() - 1)))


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


def forget_adapter(model: Any) -> None:
    """After `add_adapter`, transformers' `save_pretrained` would write the adapter alone."""
    model._hf_peft_config_loaded = False
