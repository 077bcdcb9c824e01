"""The prefill and the decode step. Tokens, positions and stop flags stay on the device, at fixed addresses."""

from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass
from functools import partial
from typing import Self

import numpy as np
import torch
from torch import Tensor

from rlhf.data.examples import Ids
from rlhf.generation.kv_cache import SCRATCH, KVCache
from rlhf.generation.requests import CompletionOutput, Request, SamplingParams
from rlhf.generation.stop_strings import StopStrings
from rlhf.kernels.attention import PLAIN_KEYS, Attention, Layer, padded_rows, send
from rlhf.kernels.cuda_graphs import Graphs
from rlhf.kernels.paged_attention import GroupedAttention
from rlhf.kernels.tree_attention import Branch
from rlhf.models import Policy
from rlhf.models.packing import PrefixTree

_STEPS_AHEAD = 8  # that a step of static shape repeats before the host looks at which sequences have stopped
_BATCH_SIZES = (16, 32, 64, 96, 128, 192, 256, 384, 512)
MOST_STATIC_ROWS = _BATCH_SIZES[-1]


@dataclass(frozen=True)
class Capacity:
    rows: int  # sequences at a time
    slots: int  # tokens in the KV cache
    length: int  # of a prompt with its completion
    new_tokens: int

    def covers(self, other: Self) -> bool:
        return all(mine >= theirs for mine, theirs in zip(astuple(self), astuple(other), strict=True))


@dataclass
class Kernels:
    """With a `paged_attention` that reads the table on the device, the step has a static shape, and fits `graphs`."""

    paged_attention: Callable[..., Tensor] | None = None
    graphs: Callable[[], Graphs] | None = None


class Decoder:
    """Each running sequence has a row of these buffers. One more row, which never goes, pads the batch.

    A sequence that has stopped repeats its last step until the host notices, and what it samples is discarded.
    """

    def __init__(self, policy: Policy, capacity: Capacity, params: SamplingParams, kernels: Kernels) -> None:
        self.backbone, self._head, self.capacity, self.params = policy.backbone, policy.head, capacity, params
        self.cache, self._paged_attention = KVCache(capacity.slots), kernels.paged_attention
        self._device, rows, columns = self.backbone.device, capacity.rows + 1, capacity.new_tokens + 1
        zeros = partial(torch.zeros, device=self._device, dtype=torch.long)
        # The host plans with these: each row's slots by position, its prompt's length, and its new tokens so far.
        self.table = np.full((rows, capacity.length), SCRATCH, np.int32)
        self.starts, self.counts = np.zeros(rows, np.int64), np.ones(rows, np.int64)
        self.openings = np.zeros(rows, np.int64)  # the length of the first turn's prompt, which rows may share
        self._at_stop_string = np.zeros(rows, bool)
        self._table, self._starts = zeros(self.table.shape, dtype=torch.int32), zeros(rows)
        self._counts, self._limits, self._going = zeros(rows) + 1, zeros(rows), zeros(rows, dtype=torch.bool)
        self._tokens, self._batch = zeros(rows, columns), zeros(capacity.rows)
        self._uniforms, self._logprobs = (zeros(rows, columns, dtype=torch.float32) + 1 for _ in range(2))
        self._states = zeros(rows, columns, self._head.width * params.keeps_states, dtype=self._head.dtype)
        self._is_stop = zeros(self._head.vocabulary, dtype=torch.bool)
        self._is_stop[[token for token in params.stop_ids if token < self._head.vocabulary]] = True
        self._graphs = kernels.graphs() if kernels.graphs else None

    @property
    def size(self) -> int:
        """Bytes on the device."""
        return self.cache.token_bytes * self.capacity.slots + self._states.nbytes

    def start(
        self, rows: np.ndarray, requests: Sequence[Request], slots: Sequence[np.ndarray], cached: np.ndarray
    ) -> None:
        """Runs the prompts, and samples each one's first token.

        `slots` has a slot for each position, and the first `cached` of a row's slots are filled already.
        """
        for row, request, own in zip(rows, requests, slots, strict=True):
            self.table[row, : len(own)], self.starts[row] = own, len(request.prompt)
        self.counts[rows], self._at_stop_string[rows] = 0, False
        at, uniforms = self._send(rows), padded_rows([request.uniforms() for request in requests])
        self._table[at], self._starts[at] = self._send(self.table[rows]), self._send(self.starts[rows])
        self._limits[at] = self._send(np.array([request.max_new_tokens for request in requests]))
        self._uniforms[at, : uniforms.shape[1]] = self._send(uniforms)
        self._counts[at], self._going[at] = 0, True
        if fresh := np.flatnonzero(cached == 0).tolist():
            self._sample(self._send(rows[fresh]), self.prefill(rows[fresh], [requests[i].prompt for i in fresh]))
        resumed = np.flatnonzero(cached)
        passes = np.cumsum(self.starts[rows[resumed]] - cached[resumed]) // self.backbone.memory.gradless_tokens
        for batch in (resumed[passes == each] for each in np.unique(passes)):
            endings = [requests[index].prompt[cached[index] :] for index in batch]
            self._sample(self._send(rows[batch]), self._extend(rows[batch], endings))

    def prefill(self, rows: np.ndarray, sequences: Sequence[Ids]) -> Tensor:
        """Fills the rows' slots, running each shared prefix once. Returns the last states, [rows, hidden]."""
        batches, states = self.backbone.gradless_batches(sequences), []
        for batch in batches:
            tree = PrefixTree([sequences[index] for index in batch])
            listed = [self.table[rows[index], : len(sequences[index])] for index in batch]
            slots, firsts = np.unique(np.concatenate(listed).astype(np.int64), return_index=True)
            attention = self._storing(tree, self._send(slots), self._send(np.concatenate(tree.paths)[firsts]))
            states.append(self.backbone.packed(tree, [[-1]] * len(batch), attention))
        return torch.cat(states)[self._send(np.argsort(np.concatenate(batches)))]

    def _extend(self, rows: np.ndarray, endings: Sequence[Ids]) -> Tensor:
        """Runs the endings of the rows' prompts, which attend to the cache for the rest. Returns the last states."""
        positions = [np.arange(end - len(ids), end) for end, ids in zip(self.starts[rows], endings, strict=True)]
        paths = [self.table[row, : self.starts[row]] for row in rows]
        new = np.concatenate([path[own] for path, own in zip(paths, positions, strict=True)])
        listed = np.concatenate([new, np.setdiff1d(np.concatenate(paths), new)]).astype(np.int64)
        places = np.empty(listed.max() + 1, np.int64)
        places[listed] = np.arange(len(listed))  # in the attention's row of keys, which begins with the queries' own
        branches = [
            Branch(places[path[: piece[-1] + 1]], len(piece))
            for path, own in zip(paths, positions, strict=True)
            for piece in np.split(own, range(PLAIN_KEYS, len(own), PLAIN_KEYS))  # a longer one needs all its queries
        ]
        attention, slots = self.backbone.tree_attention(branches, self._device), self._send(listed)

        def attend(layer: Layer, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            pools = self.cache.write(layer, slots[: len(new)], keys, values)
            return attention(layer, queries, *(pool.index_select(0, slots) for pool in pools))

        lasts = self._send(np.cumsum([len(ids) for ids in endings]) - 1)
        tokens, token_positions = self._send(np.concatenate(endings)), self._send(np.concatenate(positions))
        return self.backbone.run(tokens, token_positions, attend, lasts).index_select(0, lasts)

    def _storing(self, tree: PrefixTree, slots: Tensor, places: Tensor) -> Attention:
        """The tree's attention, which also writes the keys and values at `places` to `slots`."""
        attention, seen = self.backbone.tree_attention(tree.branches, self._device), set()

        def attend(layer: Layer, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            if layer.index in seen:
                raise NotImplementedError("its layers attend more than once")  # each time would need its own cache
            seen.add(layer.index)
            self.cache.write(layer, slots, keys.index_select(0, places), values.index_select(0, places))
            return attention(layer, queries, keys, values)

        return attend

    def advance(self, rows: np.ndarray, most_steps: int) -> None:
        """Gives each of `rows` at least one more token, without waiting for the device.

        A graph runs no Python, so after an update a `prefill` must come first, which refreshes the weights' copies.
        """
        if self._paged_attention is None:
            positions = self.starts[rows] + self.counts[rows] - 1
            self._batch[: len(rows)] = self._send(rows)
            self.step(len(rows), GroupedAttention(self.table, rows, self.openings[rows], positions, self._device))
            return
        size = min(next(size for size in _BATCH_SIZES if size >= len(rows)), self.capacity.rows)
        self._batch[:size] = self._send(np.pad(rows, (0, size - len(rows)), constant_values=self.capacity.rows))
        for _ in range(min(most_steps, _STEPS_AHEAD)):
            self._graphs(self.step, size) if self._graphs else self.step(size)

    def step(self, size: int, attention: Attention | None = None) -> None:
        """The decode step for the batch's first `size` rows: each reads its last token, and samples the next."""
        rows = self._batch[:size]
        last = self._counts[rows] - 1
        positions = self._starts[rows] + last
        slots = self._table[rows, positions].long()
        if attention is None:
            assert self._paged_attention
            attention = partial(self._paged_attention, table=self._table, rows=rows, positions=positions)

        def attend(layer: Layer, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            return attention(layer, queries, *self.cache.write(layer, slots, keys, values))

        self._sample(rows, self.backbone.run(self._tokens[rows, last], positions, attend))

    def _sample(self, rows: Tensor, hidden: Tensor) -> None:
        counts, going = self._counts[rows], self._going[rows]
        tokens, logprobs = self.params.choose(self._head, hidden, self._uniforms[rows, counts])
        self._tokens[rows, counts], self._logprobs[rows, counts] = tokens, logprobs
        if self.params.keeps_states:
            self._states[rows, counts] = hidden.to(self._states.dtype)
        counts = counts + going
        self._counts[rows], self._going[rows] = counts, going & ~self._is_stop[tokens] & (counts < self._limits[rows])

    def going(self) -> np.ndarray:
        """Which rows go on. The host waits for the device here, and learns each row's count of new tokens."""
        searched = self.counts
        self.counts, going = torch.stack([self._counts, self._going]).cpu().numpy()
        if self.params.stop_strings:
            self._cut_at_stop_strings(self.params.stop_strings, searched)
        return going.astype(bool) & ~self._at_stop_string

    def _cut_at_stop_strings(self, stops: StopStrings, searched: np.ndarray) -> None:
        """Only the host can read text, so what a GPU has sampled past a stop string is discarded."""
        rows = np.flatnonzero(self.counts > searched)
        for row, tokens in zip(rows, self._tokens[self._send(rows)].cpu().numpy(), strict=True):
            if end := stops.end(tokens[: self.counts[row]], searched[row]):
                self.counts[row], self._at_stop_string[row] = end, True
                self._counts[row], self._going[row] = end, False

    def outputs(self, rows: np.ndarray) -> list[CompletionOutput]:
        """What the rows had sampled at the last call of `going`."""
        at, outputs = self._send(rows), []
        for row, tokens, logprobs in zip(rows, self._tokens[at].tolist(), self._logprobs[at].cpu(), strict=True):
            count = self.counts[row]
            stopped = tokens[count - 1] in self.params.stop_ids or bool(self._at_stop_string[row])
            states = self._states[row, :count]
            outputs.append(CompletionOutput(tuple(tokens[:count]), stopped, logprobs[:count].clone(), states.clone()))
        return outputs

    def _send(self, array: np.ndarray) -> Tensor:
        return send(array, self._device)
