"""The one supervised loop: SFT, reward training and DPO differ only in their objective."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Generic, Protocol, TypeVar

import numpy as np

from rlhf.runtime.checkpoints import State
from rlhf.train.order import shuffled
from rlhf.train.update import Term, Updater

Item = TypeVar("Item")
Item_contra = TypeVar("Item_contra", contravariant=True)


class Objective(Protocol[Item_contra]):
    def size(self, item: Item_contra) -> int:
        """How much of a batch the item fills: one for a row, and a comparison's number of pairs."""

    def terms(self, batch: Sequence[Item_contra]) -> Iterator[Term]:
        """This process's micro-batches of the global `batch`."""


class SupervisedLoop(Generic[Item]):
    updates_a_step = 1

    def __init__(
        self, objective: Objective[Item], items: Sequence[Item], batch_size: int, updater: Updater, seed: int = 0
    ) -> None:
        self.objective, self.items, self.updater, self.seed = objective, items, updater, seed
        self._sizes = np.array([objective.size(item) for item in items])
        self.steps_per_epoch = steps_per_epoch(self._sizes.tolist(), batch_size)
        self._epoch, self._batches = -1, [np.empty(0, int)]
        self.steps_done = 0

    def batch(self, step: int) -> list[Item]:
        """Items stay whole, so that a prompt's answers run once; batches are as even as that allows."""
        epoch, position = divmod(step, self.steps_per_epoch)
        if epoch != self._epoch:
            order = np.array(shuffled(len(self.items), self.seed, epoch))
            ends, numbers = self._sizes[order].cumsum(), np.arange(1, self.steps_per_epoch)
            cuts = ends.searchsorted(numbers * ends[-1] / self.steps_per_epoch, side="right")
            # Every batch gets at least one item.
            spare = np.maximum.accumulate(np.clip(cuts - numbers, 0, len(order) - self.steps_per_epoch))
            self._epoch, self._batches = epoch, np.split(order, spare + numbers)
        return [self.items[index] for index in self._batches[position]]

    def step(self) -> dict[str, float]:
        metrics = self.updater.accumulate(partial(self.objective.terms, self.batch(self.steps_done)))
        metrics["grad_norm"] = self.updater.apply(self.steps_done, metrics["loss"])
        self.steps_done += 1
        return metrics | {"epoch": self.steps_done / self.steps_per_epoch}

    def state_dict(self) -> State:
        return {"step": self.steps_done, **self.updater.state_dict()}

    def load_state_dict(self, state: State) -> None:
        self.updater.load_state_dict(state)
        self.steps_done = state["step"]


def steps_per_epoch(sizes: Sequence[int], batch_size: int) -> int:
    return min(len(sizes), -(-sum(sizes) // batch_size))
