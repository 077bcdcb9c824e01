"""Replays a step of static shape from a CUDA graph, which launches all its kernels at once."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

Step = Callable[[int], None]
"""Works on a batch of some size. It finds its inputs at fixed addresses, and is safe to repeat if it fails early."""


class Graphs:
    """One step's graphs, by batch size."""

    def __init__(self, on_failure: Callable[[Exception], None]) -> None:
        self._on_failure = on_failure
        self._warm: set[int] = set()
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}
        self._pool: Any = None
        self._failed = False

    def __call__(self, step: Step, size: int) -> None:
        """Takes exactly one step. The first of each size compiles its kernels, and the second is captured."""
        if size in self._graphs:
            self._graphs[size].replay()
        elif self._failed or size not in self._warm:
            step(size)
            self._warm.add(size)
        else:
            stepped = False
            try:
                # A capture that fails can leave CUDA's allocator broken, so its usual cause is ruled out first.
                with _refusing_to_wait():
                    step(size)
                stepped = True
                self._capture(step, size)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                self._failed = True
                self._on_failure(error)
                if not stepped:
                    step(size)

    def _capture(self, step: Step, size: int) -> None:
        """Records a step without running it."""
        graph = torch.cuda.CUDAGraph()
        # NCCL's own threads go on calling CUDA meanwhile, which the default mode forbids.
        with _without_collections(), torch.cuda.graph(graph, pool=self._pool, capture_error_mode="thread_local"):
            step(size)
        self._graphs[size], self._pool = graph, graph.pool()


@contextmanager
def _without_collections() -> Iterator[None]:
    """The garbage collector could destroy another graph, which CUDA forbids during a capture."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@contextmanager
def _refusing_to_wait() -> Iterator[None]:
    """An operation that makes the host wait for the device raises."""
    before = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)
