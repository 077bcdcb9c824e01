"""A step happens whole or not at all, so that a run can be saved at the moment that it is stopped."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from rlhf.runtime.checkpoints import State
from rlhf.runtime.signals import held
from rlhf.train.update import Updater

_LARGEST_COPY = 2**30  # bytes of weights and Adam's state


class Loop(Protocol):
    steps_done: int
    updater: Updater

    @property
    def updates_a_step(self) -> int: ...

    def step(self) -> dict[str, float]: ...

    def state_dict(self) -> State: ...

    def load_state_dict(self, state: State) -> None: ...


@dataclass
class AtomicSteps:
    """`is_whole` is false during a step's updates, and stays so if it fails there with no copy to go back to."""

    loop: Loop
    is_whole: bool = True

    @contextmanager
    def step(self) -> Iterator[dict[str, float]]:
        """Takes a step and yields its metrics. A stop signal then waits until the block has noted them.

        Until the first update, a signal simply ends the step. After that, a step of several updates is undone from a
        copy. If that would be too large or sharded, or there is just one update, the signal waits for the step's end.
        """
        loop, updater, cluster = self.loop, self.loop.updater, self.loop.updater.cluster
        before, applied = loop.state_dict(), updater.applied
        copy: dict[str, Tensor] = {}

        def before_update() -> None:
            if updater.applied == applied:
                copies = loop.updates_a_step > 1 and cluster.mesh is None
                if copies and sum(each.nbytes for each in updater.tensors().values()) <= _LARGEST_COPY:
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
                    loop.load_state_dict(before | copy)
                    self.is_whole = bool(copy) or updater.applied == applied
                raise
            finally:
                updater.before_update = lambda: None
            yield metrics
