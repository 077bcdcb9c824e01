"""Sums gradients over processes, a few weights at a time, while the backward pass goes on.

Processes run different numbers of micro-batches, even none, and any may fail in the middle of one. So all make the
same exchanges in the same order, and a process that has no gradient for one sends zeros.
"""

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from rlhf.distributed import sharding
from rlhf.distributed.cluster import Cluster, buckets


class _Exchange(NamedTuple):
    weights: Sequence[Tensor]
    start: Callable[[], None]


class GradientSum:
    """One gradient: `backward` for each of this process's losses, and then `finish`.

    Replicated weights are summed once, during the last backward pass. Sharded ones have no room to wait: they are
    summed in every backward pass, and each such round needs all processes.
    """

    def __init__(self, parameters: Sequence[nn.Parameter], cluster: Cluster) -> None:
        self._cluster, self._units = cluster, sharding.units_of(parameters)
        replicated = [each for each in parameters if not sharding.is_sharded(each) and cluster.size > 1]
        self._sums = deque(_Exchange(part, partial(self._start_sum, part)) for part in reversed(buckets(replicated)))
        self._round: deque[_Exchange] = deque()
        self._finish_sum: Callable[[], None] = lambda: None
        self.has_begun = False  # from then on, a process cannot take back what it has added

    def backward(self, loss: Tensor, *, is_last: bool) -> None:
        if self._units:
            self._begin_round(has_work=True)
            try:
                _backward(loss, self._round)
            except BaseException:
                for unit in self._units:
                    unit.clear_gradients()
                raise
            _drain(self._round)
        elif self._sums and is_last:
            self.has_begun = True
            _backward(loss, self._sums)
        else:
            loss.backward()

    def finish(self) -> None:
        """Takes part in the others' remaining exchanges."""
        while self._units and self._begin_round(has_work=False):
            pass
        _drain(self._sums)
        self._finish_sum()

    def _begin_round(self, *, has_work: bool) -> bool:
        _drain(self._round)
        if begins := any(self._cluster.gather([has_work])):
            self.has_begun = True
            for unit in reversed(self._units):
                self._round.append(_Exchange(unit.weights, partial(unit.reduce, is_last=unit is self._units[0])))
        return begins

    def _start_sum(self, weights: Sequence[Tensor]) -> None:
        self._finish_sum()
        self._finish_sum = lambda: None
        self._finish_sum = self._cluster.start_sum([weight.grad for weight in weights if weight.grad is not None])


def _drain(pending: deque[_Exchange], is_ready: Callable[[_Exchange], bool] = lambda exchange: True) -> None:
    while pending and is_ready(pending[0]):
        pending[0].start()
        pending.popleft()


def _backward(loss: Tensor, pending: deque[_Exchange]) -> None:
    """Starts each exchange, in order, once the pass has nothing more for its weights."""
    awaited = _accumulators(loss)

    def arrived(weight: Tensor, *gradients: object) -> None:
        del awaited[weight]
        _drain(pending, lambda exchange: awaited.keys().isdisjoint(exchange.weights))

    with ExitStack() as hooks:
        for weight, node in awaited.items():
            hooks.enter_context(node.register_hook(partial(arrived, weight)))
        loss.backward()


def _accumulators(loss: Tensor) -> dict[Tensor, Any]:
    """The weights that `loss` depends on, each with the node of the graph that adds to its gradient."""
    seen: set[Any] = set()
    stack: list[Any] = [loss.grad_fn]
    while stack:
        if (node := stack.pop()) is not None and node not in seen:
            seen.add(node)
            stack += [earlier for earlier, _ in node.next_functions]
    return {node.variable: node for node in seen if hasattr(node, "variable")}
