"""The one attention function that transformers calls. It hands each layer's states to the pass's own `attention`."""

from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from rlhf.kernels.attention import Attention, Layer

NAME = "rlhf"


def sliding_windows(config: Any) -> list[int | None]:
    """Each layer's window. Read from the config, since some models hand theirs to the mask alone."""
    window = getattr(config, "sliding_window", None)
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    if others := set(kinds) - {"full_attention", "sliding_attention"}:
        raise NotImplementedError(f"it has {', '.join(sorted(others))} layers")
    return [window if kind == "sliding_attention" else None for kind in kinds]


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    attention: Attention,
    attention_dtype: torch.dtype,
    windows: list[int | None],
    **options: Any,
) -> tuple[Tensor, None]:
    """Transformers gives [1, heads, tokens, size], and builds no mask for an attention name of ours."""
    if options.get("s_aux") is not None:
        raise NotImplementedError("it has attention sinks")
    scaling = options.get("scaling") or query.shape[-1] ** -0.5
    layer = Layer(module.layer_idx, scaling, options.get("softcap"), windows[module.layer_idx])
    (_, heads, tokens, _), key_heads = query.shape, key.shape[1]
    states = (each.transpose(1, 2).reshape(tokens, key_heads, -1).to(attention_dtype) for each in (query, key, value))
    return attention(layer, *states).reshape(1, tokens, heads, -1), None


AttentionInterface.register(NAME, _attention)
