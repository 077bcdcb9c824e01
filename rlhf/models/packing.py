"""Many sequences as one row without padding, in which each shared prefix stands once.

In sorted order, a sequence shares its longest prefix with the one before it. So each adds only its own
ending to the row, and system prompts, prompts and repeated answers are shared without being named.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from rlhf.data.examples import Ids, shared_length
from rlhf.models.attention import KEY_MULTIPLE, Layer, Visibility, attend

_RUN = 64  # queries that attend together; short runs skip most of the masked triangle
_BLOCK_OVERHEAD = 8192  # a further attention call costs about as much as this many scores


def packed_length(sequences: Sequence[Ids]) -> int:
    return sum(len(ids) - shared_length(before, ids) for before, ids in pairwise([(), *sorted(sequences)]))


@dataclass(frozen=True)
class _Run:
    """Some consecutive tokens of a sequence: the last `queries` of the row's slots `path`."""

    path: np.ndarray
    queries: int


class Pack:
    """The row, and the attention layout for it. `paths[i][t]` is the slot of sequence i's token t."""

    def __init__(self, sequences: Sequence[Ids], device: torch.device, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.paths = [np.empty(0, np.int64)] * len(sequences)
        tokens: list[int] = []
        positions: list[int] = []
        runs: list[_Run] = []
        before: Ids = ()
        path = np.empty(0, np.int64)
        for index in sorted(range(len(sequences)), key=sequences.__getitem__):
            ids = sequences[index]
            start = shared_length(before, ids)
            path = np.concatenate([path[:start], len(tokens) + np.arange(len(ids) - start)])
            self.paths[index], before = path, ids
            tokens += ids[start:]
            positions += range(start, len(ids))
            cuts = [*range(start, len(ids), max(_RUN, len(ids) // 8)), len(ids)]
            runs += [_Run(path[:end], end - begin) for begin, end in pairwise(cuts)]
        self.tokens = torch.tensor(tokens, device=device)
        self.positions = torch.tensor(positions, device=device)

        self._blocks: list[Visibility] = []
        query_slots, key_slots = [], []
        for block in _blocks(runs):
            query_slots.append(_padded([run.path[-run.queries :] for run in block]))
            key_slots.append(_padded([run.path for run in block], KEY_MULTIPLE))
            key_positions = torch.arange(key_slots[-1].shape[1], device=device)[None]
            self._blocks.append(Visibility(self.positions[query_slots[-1]], key_positions))
        self._gathers = cache(lambda heads: (_Gather(query_slots, heads, device), _Gather(key_slots, heads, device)))

    def attend(self, layer: Layer, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        for_queries, for_keys = self._gathers(keys.shape[1])
        blocks = zip(for_queries(queries), for_keys(keys), for_keys(values), self._blocks, strict=True)
        return for_queries.back([attend(layer, *block) for block in blocks])


class _Gather:
    """From the row, [tokens, heads, features], to blocks of [runs, heads, tokens, features].

    One call takes all blocks, which makes the backward pass one call too.
    """

    def __init__(self, slots: list[np.ndarray], heads: int, device: torch.device) -> None:
        blocks = [block[:, None] * heads + np.arange(heads)[:, None] for block in slots]
        self._heads, self._shapes, self._sizes = heads, [b.shape for b in blocks], [b.size for b in blocks]
        self._places = np.concatenate([block.ravel() for block in blocks])
        self._index = torch.from_numpy(self._places).to(device)

    def __call__(self, states: Tensor) -> list[Tensor]:
        parts = states.flatten(0, 1).index_select(0, self._index).split(self._sizes)
        return [part.unflatten(0, shape) for part, shape in zip(parts, self._shapes, strict=True)]

    def back(self, blocks: list[Tensor]) -> Tensor:
        whole = torch.cat([block.flatten(0, 2) for block in blocks])
        return whole.index_select(0, self._first_places).unflatten(0, (-1, self._heads))

    @cached_property
    def _first_places(self) -> Tensor:
        return torch.from_numpy(np.unique(self._places, return_index=True)[1]).to(self._index.device)


def _blocks(runs: list[_Run]) -> Iterator[list[_Run]]:
    """Batches runs of like shape, for as long as padding them costs less than another call."""
    block: list[_Run] = []
    queries = keys = needed = 0
    for run in sorted(runs, key=lambda run: ((run.queries - 1).bit_length(), len(run.path)), reverse=True):
        queries, keys = max(queries, run.queries), max(keys, len(run.path))
        needed += run.queries * len(run.path)
        if block and (len(block) + 1) * queries * keys > 1.25 * needed + _BLOCK_OVERHEAD:
            yield block
            block, queries, keys, needed = [], run.queries, len(run.path), run.queries * len(run.path)
        block.append(run)
    yield block


def _padded(rows: list[np.ndarray], multiple: int = 1) -> np.ndarray:
    """Repeats each row's last slot. Such keys lie in the future, and such queries are never read."""
    columns = np.arange(-(-max(map(len, rows)) // multiple) * multiple)
    return np.stack([row.take(columns, mode="clip") for row in rows])
