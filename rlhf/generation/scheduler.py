"""Continuous batching: requests join as rows and cache slots come free, and leave as they finish."""

from dataclasses import dataclass, field
from itertools import count

import numpy as np
import torch

from rlhf.data.examples import Ids, shared_length
from rlhf.generation.decoder import Decoder
from rlhf.generation.requests import CompletionOutput, Request
from rlhf.models.packing import PrefixTree

_WORTH_A_PREFILL = 1 / 8  # of the running sequences; a smaller part of the queue waits for more room


@dataclass
class _Sequence:
    number: int
    request: Request  # of its present turn
    opening: int  # the length of its first turn's prompt, which others may share
    slots: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))  # that it holds, by position
    cached: int = 0  # positions that earlier turns left in those slots

    @property
    def lacking(self) -> int:
        return max(0, len(self.request.prompt) + self.request.max_new_tokens - len(self.slots))


class Scheduler:
    """Sequences start in the order that they were added. Those that start together share their common prefixes.

    A request holds slots for its longest completion from the start, so no running sequence is ever pushed out.
    One that has finished its turn is paused, and keeps its slots until `resume` or `release`. It loses them only to an
    older sequence that lacks room, and is then read again.
    """

    def __init__(self, decoder: Decoder) -> None:
        self._decoder, self._cache, self._numbers = decoder, decoder.cache, count()
        self._waiting: dict[int, _Sequence] = {}
        self._paused: dict[int, _Sequence] = {}
        self._running: dict[int, _Sequence] = {}  # by row
        self._free_rows = list(reversed(range(decoder.capacity.rows)))
        self._version = decoder.backbone.version
        self._room_changed = False

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._running)

    @property
    def running(self) -> int:
        return len(self._running)

    def add(self, request: Request) -> int:
        """Returns the number under which `step` will give the completion."""
        number = next(self._numbers)
        self._queue(_Sequence(number, request, len(request.prompt)))
        return number

    def resume(self, number: int, request: Request) -> None:
        """A paused sequence's next turn, whose prompt begins with the last turn's prompt and completion."""
        sequence = self._paused.pop(number)
        sequence.request = request
        self._queue(sequence)

    def release(self, number: int) -> None:
        self._evict(self._paused.pop(number))

    @torch.no_grad()
    def step(self) -> dict[int, CompletionOutput]:
        """Prefills the requests that can join, or else decodes. Returns the completions that are now finished."""
        self._follow_weights()
        if joining := self._joining():
            self._start(joining)
        elif self._running:
            counts = self._decoder.counts
            most_steps = max(each.request.max_new_tokens - counts[row] for row, each in self._running.items())
            self._decoder.advance(self._rows(), most_steps)
        return self._finished()

    def _queue(self, sequence: _Sequence) -> None:
        capacity, request = self._decoder.capacity, sequence.request
        length = len(request.prompt) + request.max_new_tokens
        if length > min(capacity.length, capacity.slots) or request.max_new_tokens > capacity.new_tokens:
            raise ValueError(f"a request of {length} tokens does not fit {capacity}")
        self._waiting[sequence.number], self._room_changed = sequence, True

    def _evict(self, sequence: _Sequence) -> None:
        self._cache.release(sequence.slots)
        sequence.slots, sequence.cached, self._room_changed = sequence.slots[:0], 0, True

    def _between_turns(self) -> list[_Sequence]:
        """Those that hold slots and are not running, the youngest last."""
        return [each for _, each in sorted((self._paused | self._waiting).items()) if each.cached]

    def _rows(self) -> np.ndarray:
        return np.fromiter(self._running, np.int64)

    def _follow_weights(self) -> None:
        """Keys and values from before an update are stale, so every sequence is read again."""
        if self._version == self._decoder.backbone.version:
            return
        self._version = self._decoder.backbone.version
        for sequence in self._between_turns():
            self._evict(sequence)
        if self._running:
            outputs = self._decoder.outputs(self._rows())
            prompts = (each.request.prompt for each in self._running.values())
            self._decoder.prefill(self._rows(), [ids + out.ids[:-1] for ids, out in zip(prompts, outputs, strict=True)])

    def _joining(self) -> list[_Sequence]:
        if not (self._waiting and self._room_changed):
            return []
        fitting: list[_Sequence] = []
        before: Ids = ()
        needed, free, holders = 0, self._cache.free, self._between_turns()
        for number in sorted(self._waiting)[: len(self._free_rows)]:
            sequence = self._waiting[number]
            needed += sequence.lacking
            if not sequence.cached:
                prompt = sequence.request.prompt
                needed, before = needed - (len(prompt) if prompt == before else shared_length(before, prompt)), prompt
            while needed > free and holders and holders[-1].number > number:
                self._evict(holders.pop())
                free = self._cache.free
            if needed > free:
                break
            fitting.append(sequence)
        self._room_changed = False
        if len(fitting) < min(len(self._waiting), _WORTH_A_PREFILL * len(self._running)):
            return []
        return [self._waiting.pop(each.number) for each in fitting]

    def _start(self, joining: list[_Sequence]) -> None:
        if fresh := [each for each in joining if not each.cached]:
            tree = PrefixTree([each.request.prompt for each in fresh])
            shared = self._cache.free_slots(len(tree.tokens))
            for sequence, path in zip(fresh, tree.paths, strict=True):
                self._hold(sequence, shared[path])
        ends = np.cumsum([each.lacking for each in joining])
        for sequence, slots in zip(joining, np.split(self._cache.free_slots(ends[-1]), ends[:-1]), strict=True):
            self._hold(sequence, slots)
        rows = np.array([self._free_rows.pop() for _ in joining])
        self._running |= zip(rows.tolist(), joining, strict=True)
        self._decoder.openings[rows] = [each.opening for each in joining]
        requests, cached = [each.request for each in joining], np.array([each.cached for each in joining])
        self._decoder.start(rows, requests, [each.slots for each in joining], cached)

    def _hold(self, sequence: _Sequence, slots: np.ndarray) -> None:
        self._cache.hold(slots)
        sequence.slots = np.concatenate([sequence.slots, slots])

    def _finished(self) -> dict[int, CompletionOutput]:
        rows, finished = self._rows(), {}
        if len(done := rows[~self._decoder.going()[rows]]):
            for row, output in zip(done.tolist(), self._decoder.outputs(done), strict=True):
                sequence = self._running.pop(row)
                sequence.cached = len(sequence.request.prompt) + len(output.ids) - 1  # the last token was never read
                self._paused[sequence.number], finished[sequence.number] = sequence, output
                self._free_rows.append(row)
            self._room_changed = True
        return finished
