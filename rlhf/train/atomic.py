"""A step happens whole or not at all, so that a run can be saved at the moment that it is stopped."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from rlhf.runtime.signals import held
from rlhf.train.update import Updater

_LARGEST_COPY = 2**30  # bytes of weights and Adam's state


class Loop(Protocol):
    steps_done: int
    updater: Updater

    @property
    def updates_a_step(self) -> int: ...

    def step(self) -> dict[str, float]: ...

    def counters(self) -> dict[str, float]: ...

    def restore(self, steps_done: int, counters: dict[str, float]) -> None: ...


@dataclass
class AtomicSteps:
    """`is_whole` is false during a step's updates, and stays so if it fails there with no copy to go back to."""

    loop: Loop
    is_whole: bool = True

    @contextmanager
    def step(self) -> Iterator[dict[str, float]]:
        """Takes a step and yields its metrics. A stop signal then waits until the block has noted them.

        Until the first update, a signal simply ends the step. After that, a step of several updates is undone from a
        copy. If that copy would be too large, or there is just one update, the signal waits for the step's end.
        """
        loop, updater, cluster = self.loop, self.loop.updater, self.loop.updater.cluster
        done, counters, applied, skipped = loop.steps_done, loop.counters(), updater.applied, updater.skipped
        copy: dict[str, Tensor] = {}

        def before_update() -> None:
            if updater.applied == applied:
                if loop.updates_a_step > 1 and sum(each.nbytes for each in updater.tensors().values()) <= _LARGEST_COPY:
                    copy.update({key: each.to("cpu", copy=True) for key, each in updater.tensors().items()})
                else:
                    waiting.enter_context(held())
                self.is_whole = False

        with ExitStack() as waiting:
            if not cluster.is_main and cluster.device.type != "cpu":
                # NCCL would leave the main process waiting for this one, and unable to save.
                waiting.enter_context(held())
            try:
                updater.before_update = before_update
                metrics = loop.step()
                waiting.enter_context(held())
                self.is_whole = True
            except BaseException:
                with held():
                    if copy:
                        updater.restore(copy)
                    self.is_whole = bool(copy) or updater.applied == applied
                    updater.skipped = skipped
                    loop.restore(done, counters)
                raise
            finally:
                updater.before_update = lambda: None
            yield metrics
