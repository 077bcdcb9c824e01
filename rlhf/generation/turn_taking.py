"""Sequences that pause after a turn, and go on when their caller has the next prompt.

Rounding depends on which sequences share a batch. So the step at which one goes on is decided by counting steps and
sequences, and never by a clock or by which answer came first: results do not depend on how long an answer takes.
"""

from collections.abc import Callable, Sequence
from typing import Protocol

from rlhf.generation.requests import CompletionOutput, Request

NextTurn = Callable[[], Request | None]
"""Waits for a sequence's next request, whose prompt extends all that it has so far. None ends the sequence."""
Respond = Callable[[int, CompletionOutput], NextTurn | None]
"""Takes a sequence's index and its finished turn, and starts whatever follows without waiting. None ends it."""

_STEPS_TO_ANSWER = 8  # that others decode before a paused sequence is waited for


class Engine(Protocol):
    @property
    def running(self) -> int:
        """How many sequences the next step would work on, if no paused one went on."""

    def add(self, request: Request) -> int: ...

    def resume(self, number: int, request: Request) -> None: ...

    def release(self, number: int) -> None: ...

    def step(self) -> dict[int, CompletionOutput]: ...


class TurnTaking:
    """It outlives an engine that ran out of memory, so that the next one repeats no finished turn."""

    def __init__(self, requests: Sequence[Request], respond: Respond) -> None:
        self.requests, self._respond = dict(enumerate(requests)), respond  # the latest of each unfinished sequence
        self._paused: dict[int, tuple[int, NextTurn]] = {}  # since which step, and for what
        self._steps = 0

    def settle(self) -> None:
        """Waits for all paused sequences, as a new engine needs."""
        for index in list(self._paused):
            self._next_request(index)

    def run(self, engine: Engine) -> None:
        order = sorted(self.requests, key=lambda index: self.requests[index].prompt)  # neighbours share most
        numbers = {index: engine.add(self.requests[index]) for index in order}
        indices = {number: index for index, number in numbers.items()}
        while self.requests:
            self._steps += 1
            for number, output in engine.step().items():
                if next_turn := self._respond(indices[number], output):
                    self._paused[indices[number]] = self._steps, next_turn
                else:
                    del self.requests[indices[number]]
                    engine.release(number)
            for index in self._due(engine.running):
                if request := self._next_request(index):
                    engine.resume(numbers[index], request)
                else:
                    engine.release(numbers[index])

    def _due(self, running: int) -> list[int]:
        """Sequences go on when they would double the batch, so a turn costs few prefills and few waits."""
        if not running:
            return list(self._paused)
        due = [index for index, (since, _) in self._paused.items() if self._steps - since >= _STEPS_TO_ANSWER]
        return due if len(due) >= running else []

    def _next_request(self, index: int) -> Request | None:
        if request := self._paused.pop(index)[1]():
            self.requests[index] = request
        else:
            del self.requests[index]
        return request
