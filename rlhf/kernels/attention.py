"""Attention under a mask in plain PyTorch, and what all forms of attention have in common.

States are [tokens, key heads, features]. The query heads that share a key head lie side by side in its features.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

KEY_MULTIPLE = 32  # the CPU's softmax takes twice as long over rows that do not fill its vectors

# On the CPU, plain matmuls beat the fused kernel, but hold a score for each query and key.
PLAIN_KEYS = 1024


@dataclass(frozen=True)
class Layer:
    """What one attention layer asks for."""

    index: int
    scaling: float
    softcap: float | None
    window: int | None


class Attention(Protocol):
    """Knows which tokens of one forward pass see which."""

    def __call__(self, layer: Layer, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor: ...


def send(array: np.ndarray, device: torch.device) -> Tensor:
    """To the device, without waiting for the work that it has queued."""
    return torch.from_numpy(np.ascontiguousarray(array)).to(device, non_blocking=True)


class Mask:
    """Which keys each query of some batched rows may see: those that are `allowed`, not later, and in the window.

    `query_positions` is [rows, queries], `key_positions` [rows, keys] and `allowed` [rows, queries, keys].
    """

    def __init__(self, query_positions: Tensor, key_positions: Tensor, allowed: Tensor | bool = True) -> None:
        self._queries, self._keys, self._allowed = query_positions[:, :, None], key_positions[:, None, :], allowed
        self._biases: dict[tuple[int | None, int, int], Tensor] = {}

    def bias(self, window: int | None, heads: int, repeats: int, dtype: torch.dtype) -> Tensor:
        """[rows × heads, queries × repeats, keys], to add to the scores. Layers that are alike share it."""
        if (window, heads, repeats) not in self._biases:
            visible = (self._keys <= self._queries) & self._allowed
            if window:
                visible &= self._keys > self._queries - window
            bias = torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -1e30)
            self._biases[window, heads, repeats] = bias.repeat_interleave(repeats, 1).repeat_interleave(heads, 0)
        return self._biases[window, heads, repeats]


def masked_attention(layer: Layer, queries: Tensor, keys: Tensor, values: Tensor, mask: Mask) -> Tensor:
    """All are [rows, key heads, tokens, features]. Query heads count as more queries, so keys are never repeated."""
    (rows, key_heads, length, features), size = queries.shape, keys.shape[-1]
    if layer.softcap or (keys.is_cpu and (keys.shape[2] <= PLAIN_KEYS or not keys.requires_grad)):
        mixed = attention_weights(layer, queries, keys, mask).bmm(values.flatten(0, 1))
    else:
        bias = mask.bias(layer.window, 1, features // size, queries.dtype)[:, None]
        queries = queries.reshape(rows, key_heads, -1, size)
        mixed = F.scaled_dot_product_attention(queries, keys, values, bias, scale=layer.scaling)
    return mixed.reshape(rows, key_heads, length, -1)


def attention_weights(layer: Layer, queries: Tensor, keys: Tensor, mask: Mask) -> Tensor:
    """[rows × key heads, tokens × query heads of each, keys]."""
    (rows, key_heads, _, features), size = queries.shape, keys.shape[-1]
    bias = mask.bias(layer.window, key_heads, features // size, queries.dtype)
    queries, keys = queries.reshape(rows * key_heads, -1, size), keys.flatten(0, 1).mT
    if layer.softcap:
        scores = (queries.bmm(keys) * (layer.scaling / layer.softcap)).tanh() * layer.softcap + bias
    else:
        scores = bias.baddbmm(queries, keys, alpha=layer.scaling)
    return scores.softmax(-1).to(queries.dtype)


class Gather:
    """From [tokens, heads, features] to blocks of [rows, heads, tokens, features], by each block's [rows, tokens].

    One call takes all blocks, which makes the backward pass one call too.
    """

    def __init__(self, blocks: Sequence[np.ndarray], heads: int, device: torch.device) -> None:
        blocks = [block[:, None] * heads + np.arange(heads)[:, None] for block in blocks]
        self._heads, self._shapes, self._sizes = heads, [b.shape for b in blocks], [b.size for b in blocks]
        self._places = np.concatenate([block.ravel() for block in blocks])
        self._index = send(self._places, device)

    def __call__(self, states: Tensor) -> list[Tensor]:
        taken = states.flatten(0, 1).index_select(0, self._index)
        parts = taken.split(self._sizes) if len(self._sizes) > 1 else [taken]
        return [part.view(*shape, -1) for part, shape in zip(parts, self._shapes, strict=True)]

    def back(self, blocks: Sequence[Tensor]) -> Tensor:
        """The tokens that the blocks hold, in order. One that stands in several places is read from the first."""
        parts = [block.flatten(0, 2) for block in blocks]
        whole = torch.cat(parts) if len(parts) > 1 else parts[0]
        return whole.index_select(0, self._first_places).view(-1, self._heads, whole.shape[1])

    @cached_property
    def _first_places(self) -> Tensor:
        return send(np.unique(self._places, return_index=True)[1], self._index.device)


def padded_rows(rows: Sequence[np.ndarray], multiple: int = 1) -> np.ndarray:
    """[rows, longest], rounded up to a multiple. A row is padded with its last entry."""
    columns = np.arange(-(-max(map(len, rows)) // multiple) * multiple)
    return np.stack([row.take(columns, mode="clip") for row in rows])
