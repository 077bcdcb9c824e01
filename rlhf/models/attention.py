"""The one attention function that transformers calls. A layout, passed as a keyword, says who sees whom."""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface

NAME = "rlhf"

KEY_MULTIPLE = 32  # the CPU's softmax takes twice as long over rows that do not fill its vectors

# On the CPU, plain products beat the fused kernel, but keep a score for each key until the backward pass.
PLAIN_KEYS = 1024


@dataclass(frozen=True)
class Layer:
    """What one attention layer asks for."""

    index: int
    scaling: float
    softcap: float | None
    window: int | None


class Layout(Protocol):
    dtype: torch.dtype

    def attend(self, layer: Layer, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """All are [tokens, key heads, features], as is the result."""


class Visibility:
    """Which keys each query of some batched rows may see: causal, within a window, and `allowed`.

    `query_positions` is [rows, queries], `key_positions` [rows or 1, keys].
    """

    def __init__(self, query_positions: Tensor, key_positions: Tensor, allowed: Tensor | bool = True) -> None:
        self._distances = query_positions[:, :, None] - key_positions[:, None, :]
        self._visible = (self._distances >= 0) & allowed
        self._biases: dict[tuple[int | None, int, int], Tensor] = {}

    def bias(self, window: int | None, heads: int, repeats: int, dtype: torch.dtype) -> Tensor:
        """[rows * heads, queries * repeats, keys], to add to the scores. Layers that are alike share it."""
        if (window, heads, repeats) not in self._biases:
            visible = self._visible & (self._distances < window) if window else self._visible
            bias = torch.where(visible, 0.0, -1e30).to(dtype)
            self._biases[window, heads, repeats] = bias.repeat_interleave(repeats, 1).repeat_interleave(heads, 0)
        return self._biases[window, heads, repeats]


def attend(layer: Layer, queries: Tensor, keys: Tensor, values: Tensor, visibility: Visibility) -> Tensor:
    """All are [rows, key heads, tokens, features]. The query heads that share a key head lie side by side.

    They count as more queries, so that keys are never copied for each head.
    """
    (rows, key_heads, length, features), size = queries.shape, keys.shape[-1]
    queries, repeats = queries.reshape(rows * key_heads, -1, size), features // size
    if layer.softcap or (keys.is_cpu and (keys.shape[2] <= PLAIN_KEYS or not keys.requires_grad)):
        bias, keys = visibility.bias(layer.window, key_heads, repeats, queries.dtype), keys.flatten(0, 1).mT
        if layer.softcap:
            scores = (queries.bmm(keys) * (layer.scaling / layer.softcap)).tanh() * layer.softcap + bias
        else:
            scores = bias.baddbmm(queries, keys, alpha=layer.scaling)
        mixed = scores.softmax(-1).to(values.dtype).bmm(values.flatten(0, 1))
    else:
        bias, queries = visibility.bias(layer.window, 1, repeats, queries.dtype), queries.unflatten(0, (rows, -1))
        mixed = F.scaled_dot_product_attention(queries, keys, values, bias[:, None], scale=layer.scaling)
    return mixed.reshape(rows, key_heads, length, -1)


def sliding_windows(config: Any) -> list[int | None]:
    """Each layer's window. Read from the config, since some models hand theirs to the mask alone."""
    window = getattr(config, "sliding_window", None)
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    if others := set(kinds) - {"full_attention", "sliding_attention"}:
        raise NotImplementedError(f"{', '.join(sorted(others))} layers")
    return [window if kind == "sliding_attention" else None for kind in kinds]


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    layout: Layout,
    windows: list[int | None],
    **options: Any,
) -> tuple[Tensor, None]:
    """Transformers gives [1, heads, tokens, size], and builds no mask for an attention name of ours."""
    if options.get("s_aux") is not None:
        raise NotImplementedError("attention sinks")
    scaling = options.get("scaling") or query.shape[-1] ** -0.5
    layer = Layer(module.layer_idx, scaling, options.get("softcap"), windows[module.layer_idx])
    (_, heads, tokens, _), key_heads = query.shape, key.shape[1]
    states = (state.transpose(1, 2).reshape(tokens, key_heads, -1).to(layout.dtype) for state in (query, key, value))
    return layout.attend(layer, *states).reshape(1, tokens, heads, -1), None


AttentionInterface.register(NAME, _attention)
