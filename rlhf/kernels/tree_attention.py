"""Attention over a prefix tree that is packed into one row: in plain blocks, or in one call of flash attention."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from rlhf.kernels import private
from rlhf.kernels.attention import KEY_MULTIPLE, PLAIN_KEYS, Gather, Layer, Mask, masked_attention, padded_rows, send

_RUN = 64  # queries that attend together; short runs skip most of the masked triangle
_BLOCK_OVERHEAD = 8192  # a further attention call costs about as much as this many scores


@dataclass(frozen=True)
class Branch:
    """Consecutive tokens of one sequence. `path` has their places in the row, and the last `queries` attend."""

    path: np.ndarray
    queries: int


class FlashAttention:
    """Each branch is one sequence of a variable-length call. The branches' queries must make up the row in order."""

    def __init__(self, branches: Sequence[Branch], device: torch.device) -> None:
        queries, keys = [each.queries for each in branches], [len(each.path) for each in branches]
        query_bounds, key_bounds = (send(np.cumsum([0, *each], dtype=np.int32), device) for each in (queries, keys))
        self._bounds, self._longest = (query_bounds, key_bounds), (max(queries), max(keys))
        self._paths = None if queries == keys else send(np.concatenate([each.path for each in branches]), device)

    def __call__(self, layer: Layer, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        if layer.softcap:
            raise NotImplementedError("it cannot cap attention scores")
        (tokens, heads, _), size = queries.shape, keys.shape[-1]
        if self._paths is not None:
            keys, values = keys.index_select(0, self._paths), values.index_select(0, self._paths)
        states = queries.reshape(tokens, -1, size), keys, values
        mixed = private.flash_attention(states, self._bounds, self._longest, layer.scaling, layer.window)
        return mixed.reshape(tokens, heads, -1)


class BlockAttention:
    """The plain form. Branches are cut into short runs of queries, and runs of like shape attend as one block."""

    def __init__(self, branches: Sequence[Branch], device: torch.device) -> None:
        self._branches, self._device = branches, device
        self._plans: dict[tuple[object, ...], tuple[Gather, Gather, list[Mask | None]]] = {}

    def __call__(self, layer: Layer, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        if (kind := (layer.window, layer.softcap, keys.shape[1])) not in self._plans:
            self._plans[kind] = self._plan(layer, keys.shape[1])
        for_queries, for_keys, masks = self._plans[kind]
        blocks = zip(for_queries(queries), for_keys(keys), for_keys(values), masks, strict=True)
        return for_queries.back(
            [masked_attention(layer, q, k, v, mask) if mask else _causal(layer, q, k, v) for q, k, v, mask in blocks]
        )

    def _plan(self, layer: Layer, heads: int) -> tuple[Gather, Gather, list[Mask | None]]:
        runs, whole = [], []
        for branch in self._branches:
            length = len(branch.path)
            plainly_causal = not layer.softcap and length <= (layer.window or length)
            # A long branch that is mostly its own needs no mask, so its memory grows only with its length.
            if plainly_causal and max(PLAIN_KEYS, length - branch.queries) < branch.queries:
                whole.append(branch.path[None])
                continue
            step = max(_RUN, min(length, layer.window or length) // 8)  # each run has its own copy of its keys
            for begin, end in pairwise([*range(length - branch.queries, length, step), length]):
                first = max(0, begin + 1 - layer.window) if layer.window else 0
                runs.append(Branch(branch.path[first:end], end - begin))
        queries, keys, masks = [], [], []
        for block in _blocks(runs):
            queries.append(padded_rows([run.path[-run.queries :] for run in block]))
            keys.append(padded_rows([run.path for run in block], KEY_MULTIPLE))  # the padding lies in the future
            positions = padded_rows([np.arange(len(run.path))[-run.queries :] for run in block])
            masks.append(Mask(send(positions, self._device), send(np.arange(keys[-1].shape[1])[None], self._device)))
        gathers = [Gather(blocks + whole, heads, self._device) for blocks in (queries, keys)]
        return gathers[0], gathers[1], [*masks, *[None] * len(whole)]


def _causal(layer: Layer, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """All are [1, key heads, tokens, features]. Each key head is a batch entry, with its query heads as heads."""
    queries = queries[0].unflatten(-1, (-1, keys.shape[-1])).transpose(1, 2)
    keys, values = (each[0, :, None].expand(-1, queries.shape[1], -1, -1) for each in (keys, values))
    mixed = F.scaled_dot_product_attention(queries, keys, values, is_causal=True, scale=layer.scaling)
    return mixed.transpose(1, 2).flatten(2)[None]


def _blocks(runs: list[Branch]) -> Iterator[list[Branch]]:
    """Batches runs of like shape, for as long as padding them costs less than another call."""
    block: list[Branch] = []
    queries = keys = needed = 0
    for run in sorted(runs, key=lambda run: ((run.queries - 1).bit_length(), len(run.path)), reverse=True):
        queries, keys = max(queries, run.queries), max(keys, len(run.path))
        needed += run.queries * len(run.path)
        if block and (len(block) + 1) * queries * keys > 1.25 * needed + _BLOCK_OVERHEAD:
            yield block
            block, queries, keys, needed = [], run.queries, len(run.path), run.queries * len(run.path)
        block.append(run)
    if block:
        yield block
