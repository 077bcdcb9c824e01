"""Paged attention as one Triton kernel, with no shape that depends on the sequences' lengths.

Importing this needs Triton, which PyTorch's CUDA builds for Linux bring along.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from rlhf.kernels.attention import Layer

_SMALLEST_DOT = 16  # each side of a `tl.dot`
_TILE_BYTES = 2**14  # of the keys that one iteration loads; with values and pipelining, they fit 100 kB


def paged_attention(
    layer: Layer, queries: Tensor, keys: Tensor, values: Tensor, table: Tensor, rows: Tensor, positions: Tensor
) -> Tensor:
    """`queries` are [sequences, key heads, features], and `keys` and `values` a layer's cache, [slots, heads, size].

    Sequence i attends to the slots `table[rows[i], : positions[i] + 1]`.
    """
    if keys.shape != values.shape:
        raise NotImplementedError("keys and values differ in size")
    queries = queries.contiguous()
    mixed = torch.empty_like(queries)
    window = layer.window or table.shape[1]
    arguments = queries, keys, values, mixed, table, rows, positions, table.stride(0), window, layer.scaling
    attend[queries.shape[:2]](*arguments, **constants(layer, queries, keys))
    return mixed


def constants(layer: Layer, queries: Tensor, keys: Tensor) -> dict[str, Any]:
    """What the kernel is compiled for."""
    _, heads, size = keys.shape
    repeats, padded_size = queries.shape[-1] // size, max(_SMALLEST_DOT, triton.next_power_of_2(size))
    return {
        "HEADS": heads,
        "REPEATS": repeats,
        "SIZE": size,
        "PADDED_REPEATS": max(_SMALLEST_DOT, triton.next_power_of_2(repeats)),
        "PADDED_SIZE": padded_size,
        "TILE": max(_SMALLEST_DOT, min(64, _TILE_BYTES // (padded_size * keys.element_size()))),
        "CAP": float(layer.softcap or 0),
    }


@triton.jit(do_not_specialize=["table_width", "window"])
def attend(  # type: ignore[no-untyped-def]
    queries, keys, values, mixed, table, rows, positions, table_width, window, scale,
    HEADS: tl.constexpr, REPEATS: tl.constexpr, SIZE: tl.constexpr,
    PADDED_REPEATS: tl.constexpr, PADDED_SIZE: tl.constexpr, TILE: tl.constexpr, CAP: tl.constexpr,
):  # fmt: skip
    """One program takes one key head of one sequence, with all the query heads that share it, by an online softmax."""
    sequence, head = tl.program_id(0), tl.program_id(1)
    slots = table + tl.load(rows + sequence) * table_width
    end = tl.load(positions + sequence).to(tl.int32) + 1
    repeat, feature = tl.arange(0, PADDED_REPEATS)[:, None], tl.arange(0, PADDED_SIZE)[None, :]
    own = ((sequence * HEADS + head) * REPEATS + repeat) * SIZE + feature
    is_query = (repeat < REPEATS) & (feature < SIZE)
    query = tl.load(queries + own, mask=is_query, other=0.0)

    largest = tl.full([PADDED_REPEATS], float("-inf"), tl.float32)
    denominator = tl.zeros([PADDED_REPEATS], tl.float32)
    numerator = tl.zeros([PADDED_REPEATS, PADDED_SIZE], tl.float32)
    for begin in range(tl.maximum(end - window, 0), end, TILE):
        position = begin + tl.arange(0, TILE)
        slot = tl.load(slots + position, mask=position < end, other=0).to(tl.int64)
        cached = (slot[:, None] * HEADS + head) * SIZE + feature
        is_key = (position[:, None] < end) & (feature < SIZE)
        key = tl.load(keys + cached, mask=is_key, other=0.0)
        scores = tl.dot(query, tl.trans(key), input_precision="ieee") * scale  # the default would round fp32 to tf32
        if CAP > 0:
            scores = CAP - 2 * CAP / (tl.exp(scores * (2 / CAP)) + 1)  # CAP × tanh(scores / CAP)
        scores = tl.where(position[None, :] < end, scores, float("-inf"))
        raised = tl.maximum(largest, tl.max(scores, axis=1))
        weights, rescale = tl.exp(scores - raised[:, None]), tl.exp(largest - raised)
        value = tl.load(values + cached, mask=is_key, other=0.0)
        numerator = numerator * rescale[:, None] + tl.dot(weights.to(value.dtype), value, input_precision="ieee")
        largest, denominator = raised, denominator * rescale + tl.sum(weights, axis=1)
    tl.store(mixed + own, (numerator / denominator[:, None]).to(query.dtype), mask=is_query)
