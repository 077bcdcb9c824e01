"""The time that the phases of a step take."""

import time
from collections.abc import Iterator
from contextlib import contextmanager


class Stopwatch:
    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}  # under the metrics' names

    @contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        name, started = f"{phase}_seconds", time.perf_counter()
        yield
        self.seconds[name] = self.seconds.get(name, 0.0) + time.perf_counter() - started
