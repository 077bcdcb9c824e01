"""Continuous batching: requests join as rows and cache slots come free, and leave as they finish."""

from collections import deque
from itertools import count

import numpy as np
import torch

from rlhf.data.examples import Ids, shared_length
from rlhf.generation.decoder import Decoder
from rlhf.generation.requests import CompletionOutput, Request
from rlhf.models.packing import PrefixTree

_WORTH_A_PREFILL = 1 / 8  # of the running sequences; a smaller part of the queue waits for more room


class Scheduler:
    """Requests start in the order that they were added. Those that start together share their common prefixes.

    A request holds slots for its longest completion from the start, so none is ever pushed out.
    """

    def __init__(self, decoder: Decoder) -> None:
        self._decoder, self._cache, self._numbers = decoder, decoder.cache, count()
        self._waiting: deque[tuple[int, Request]] = deque()
        self._running: dict[int, tuple[int, Request]] = {}  # by row
        self._free_rows = list(reversed(range(decoder.capacity.rows)))
        self._version = decoder.backbone.version
        self._room_changed = False

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._running)

    def add(self, request: Request) -> int:
        """Returns the number under which `step` will give the completion."""
        capacity, length = self._decoder.capacity, len(request.prompt) + request.max_new_tokens
        if length > min(capacity.length, capacity.slots) or request.max_new_tokens > capacity.new_tokens:
            raise ValueError(f"a request of {length} tokens does not fit {capacity}")
        self._waiting.append((number := next(self._numbers), request))
        self._room_changed = True
        return number

    @torch.no_grad()
    def step(self) -> dict[int, CompletionOutput]:
        """Prefills the requests that can join, or else decodes. Returns the completions that are now finished."""
        self._follow_weights()
        if joining := self._joining():
            self._start(joining)
        elif self._running:
            counts = self._decoder.counts
            most_steps = max(request.max_new_tokens - counts[row] for row, (_, request) in self._running.items())
            self._decoder.advance(self._rows(), most_steps)
        return self._finished()

    def _rows(self) -> np.ndarray:
        return np.fromiter(self._running, np.int64)

    def _follow_weights(self) -> None:
        """Keys and values from before an update are stale, so the running sequences are read again."""
        if self._version != self._decoder.backbone.version and self._running:
            outputs = self._decoder.outputs(self._rows())
            prompts = (request.prompt for _, request in self._running.values())
            self._decoder.prefill(self._rows(), [ids + out.ids[:-1] for ids, out in zip(prompts, outputs, strict=True)])
        self._version = self._decoder.backbone.version

    def _joining(self) -> list[tuple[int, Request]]:
        if not (self._waiting and self._room_changed):
            return []
        self._room_changed, fitting, room = False, 0, self._cache.free
        before: Ids = ()
        for _, request in self._waiting:
            prompt = request.prompt
            room -= request.max_new_tokens + (0 if prompt == before else len(prompt) - shared_length(before, prompt))
            if room < 0 or fitting == len(self._free_rows):
                break
            fitting, before = fitting + 1, prompt
        if fitting < min(len(self._waiting), _WORTH_A_PREFILL * len(self._running)):
            return []
        return [self._waiting.popleft() for _ in range(fitting)]

    def _start(self, joining: list[tuple[int, Request]]) -> None:
        requests = [request for _, request in joining]
        tree = PrefixTree([request.prompt for request in requests])
        sizes = np.cumsum([len(tree.tokens), *(request.max_new_tokens for request in requests)])
        shared, *own = np.split(self._cache.free_slots(sizes[-1]), sizes[:-1])
        slots = [np.concatenate([shared[path], new]) for path, new in zip(tree.paths, own, strict=True)]
        for each in slots:
            self._cache.hold(each)
        rows = [self._free_rows.pop() for _ in joining]
        self._running |= zip(rows, joining, strict=True)
        self._decoder.start(np.array(rows), requests, slots)

    def _finished(self) -> dict[int, CompletionOutput]:
        rows, finished = self._rows(), {}
        if len(done := rows[~self._decoder.going()[rows]]):
            for row, output in zip(done.tolist(), self._decoder.outputs(done), strict=True):
                number, request = self._running.pop(row)
                self._cache.release(self._decoder.table[row, : len(request.prompt) + request.max_new_tokens])
                self._free_rows.append(row)
                finished[number] = output
            self._room_changed = True
        return finished
