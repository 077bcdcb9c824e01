"""Attention of one new token for each sequence, over a KV cache that a table of slots indexes. The plain form.

Sequences with one prompt attend as a group, so that the prompt is read once. A group's keys are its prompt and then
each member's own tokens, and a mask hides the other members'.
"""

from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from rlhf.kernels import private
from rlhf.kernels.attention import Gather, Layer, Mask, attention_weights, masked_attention, send

_WIDTHS = (1, 2, 4, 8)  # sequences in a group
_READ_COST = 3  # reading a key and its value costs about as much as this many sequences' scores for them
_KEY_MULTIPLE = 16  # each new shape costs the CPU a new kernel
_BLOCK_OVERHEAD = 2048  # a further attention call costs about as much as reading this many keys


class GroupedAttention:
    """`table` [rows, positions] has the slots. The other arrays have an entry for each sequence: its row of the
    table, its prompt's length, and the position of its new token.
    """

    def __init__(
        self, table: np.ndarray, rows: np.ndarray, starts: np.ndarray, positions: np.ndarray, device: torch.device
    ) -> None:
        self._device, self._members, self._slots, self._masks = device, [], [], []
        self._gathers: dict[int, tuple[Gather, Gather]] = {}
        own = int((positions - starts).max() + 1)
        prompts = table[rows, starts - 1]  # only equal prompts end in the same slot
        for members in _blocks(_groups(prompts, starts, own), starts):
            start, width = starts[members[:, :1]], members.shape[1]
            shared = int(start.max()) + -(int(start.max()) + width * own) % _KEY_MULTIPLE
            owners = np.repeat(np.arange(-1, width), [shared, *[own] * width])
            offsets = np.concatenate([np.arange(shared), np.tile(np.arange(own), width)])
            key_positions = offsets + np.where(owners < 0, 0, start)
            readers = members[:, owners.clip(0)]
            in_prompt = (key_positions < start)[:, None]
            allowed = in_prompt | (owners == np.arange(width)[:, None])
            self._members.append(members)
            # Masked keys are read too, so they must be slots that were written: others may hold NaN.
            self._slots.append(table[rows[readers], np.minimum(key_positions, positions[readers])].astype(np.int64))
            self._masks.append(Mask(*(send(each, device) for each in (positions[members], key_positions, allowed))))
        self._alone = np.array_equal(self._members[0], np.arange(len(rows))[:, None])
        self._bags: dict[tuple[int, ...], tuple[Tensor, Tensor]] = {}

    def __call__(self, layer: Layer, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """`keys` and `values` are a layer's whole cache, [slots, key heads, size], with the new tokens in it."""
        if (heads := keys.shape[1]) not in self._gathers:
            self._gathers[heads] = Gather(self._members, heads, self._device), Gather(self._slots, heads, self._device)
        for_queries, for_keys = self._gathers[heads]
        if self._alone and values.is_cpu and private.HAS_FBGEMM:
            return self._weighted_values(layer, queries, for_keys(keys)[0], values)
        blocks = zip(for_queries(queries), for_keys(keys), for_keys(values), self._masks, strict=True)
        return for_queries.back([masked_attention(layer, *block) for block in blocks])

    def _weighted_values(self, layer: Layer, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """With nothing to share, summing the values where they lie is faster than gathering them for a matmul."""
        (count, heads, _), weights = queries.shape, attention_weights(layer, queries[:, :, None], keys, self._masks[0])
        if (shape := weights.shape[:2]) not in self._bags:
            places = self._slots[0][:, None] * heads + np.arange(heads)[:, None]
            bags = send(places.repeat(shape[1], 1).ravel(), self._device)
            self._bags[shape] = bags, torch.arange(0, len(bags), weights.shape[2])
        bags, offsets = self._bags[shape]
        mixed = F.embedding_bag(bags, values.flatten(0, 1), offsets, mode="sum", per_sample_weights=weights.flatten())
        return mixed.view(count, heads, -1)


def _groups(prompts: np.ndarray, starts: np.ndarray, own: int) -> np.ndarray:
    """[groups, width]: sequences with one prompt. A group that is not full repeats its last member.

    Each member computes scores for the whole group, so a wide one pays only for a long prompt.
    """
    order = np.argsort(prompts, kind="stable")
    firsts, counts = np.unique(prompts[order], return_index=True, return_counts=True)[1:]
    lengths = starts[order[firsts]]
    width = min(_WIDTHS, key=lambda width: (_READ_COST + width) * (-(-counts // width) @ (lengths + width * own)))
    leaders = np.flatnonzero((np.arange(len(order)) - np.repeat(firsts, counts)) % width == 0)
    lasts = np.repeat(firsts + counts - 1, counts)[leaders]
    return order[np.minimum(leaders[:, None] + np.arange(width), lasts[:, None])]


def _blocks(groups: np.ndarray, starts: np.ndarray) -> Iterator[np.ndarray]:
    """Batches groups with prompts of like length, for as long as padding them costs less than another call."""
    groups = groups[np.argsort(-starts[groups[:, 0]], kind="stable")]
    while len(groups):
        lengths = starts[groups[:, 0]]
        saved = (lengths[0] - lengths) * np.arange(len(groups), 0, -1)
        cut = int(saved.argmax()) if saved.max() > _BLOCK_OVERHEAD else len(groups)
        yield from _blocks(groups[:cut], starts) if cut < len(groups) else [groups[np.argsort(groups[:, 0])]]
        groups = groups[cut:]
