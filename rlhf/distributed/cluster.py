"""The processes of one job. Every exchange between them goes through this class."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from rlhf.errors import UserError

T = TypeVar("T")

_BUCKET = 2**24  # elements summed at a time


def buckets(tensors: Sequence[Tensor]) -> list[list[Tensor]]:
    """Neighbours that go through one exchange."""
    parts: list[list[Tensor]] = []
    size = _BUCKET
    for tensor in tensors:
        if size >= _BUCKET:
            parts.append([])
            size = 0
        parts[-1].append(tensor)
        size += tensor.numel()
    return parts


class Cluster:
    """A single process on the CPU. `Launched` is the same thing across Accelerate's processes."""

    rank = 0
    size = 1
    device = torch.device("cpu")
    mesh: DeviceMesh | None = None  # if trainable weights are sharded

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def gather(self, items: list[T]) -> list[T]:
        """Every process's items, in rank order, on every process."""
        return items

    def sum_in_place(self, tensors: Sequence[Tensor]) -> None:
        """Replaces each tensor by its sum over the processes."""
        for bucket in buckets(tensors):
            self.start_sum(bucket)()

    def start_sum(self, tensors: Sequence[Tensor]) -> Callable[[], None]:
        """The same in one exchange, which goes on in the background. The function that it returns completes it."""
        return lambda: None

    def all_agree(self, value: object) -> bool:
        """After an error in a sharded job: whether every process soon comes here too, with the same value."""
        return True

    def share(self, costs: Sequence[float]) -> list[int]:
        """The positions that this process takes, so that all carry about the same total cost."""
        loads, mine = [0.0] * self.size, []
        for position in sorted(range(len(costs)), key=lambda position: -costs[position]):
            rank = loads.index(min(loads))
            loads[rank] += costs[position]
            if rank == self.rank:
                mine.append(position)
        return sorted(mine)

    def together(self, work: Callable[[], list[T]]) -> list[T]:
        """Gathers the results of `work`. A `UserError` on any process is raised on all of them."""
        try:
            outcome: list[T] | UserError = work()
        except UserError as error:
            outcome = error
        results: list[T] = []
        for part in self.gather([outcome]):
            if isinstance(part, UserError):
                raise part
            results += part
        return results

    def map(self, work: Callable[[list[int]], Sequence[T]], costs: Sequence[float]) -> list[T]:
        """One result for each cost, in order, on every process. `work` gets this process's positions."""
        mine = self.share(costs)
        results = dict(self.together(lambda: list(zip(mine, work(mine) if mine else [], strict=True))))
        return [results[position] for position in range(len(costs))]

    def on_main(self, work: Callable[[], T]) -> T:
        """Runs `work` on the main process alone, and gives its result to all."""
        return self.together(lambda: [work()] if self.is_main else [])[0]
