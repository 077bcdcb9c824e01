"""The one update step: micro-batches to a gradient, and the gradient to new weights."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from rlhf.errors import UserError
from rlhf.runtime.cluster import Cluster

_SKIPS_IN_A_ROW = 5
_WARMUP_SHARE = 0.05


@dataclass(frozen=True)
class Term:
    """A micro-batch's part of the loss, already weighted by global counts, and its parts of some sums."""

    loss: Tensor
    sums: Mapping[str, Tensor | float]


Retry = Callable[[Callable[[], Any]], Any]
"""Runs some work, and may run it again with smaller micro-batches if memory runs out."""


def total(terms: Callable[[], Iterable[Term]], cluster: Cluster, retry: Retry) -> dict[str, float]:
    """The `loss` and the other sums, over all terms of all processes."""

    def local() -> list[tuple[str, float]]:
        parts = [part for term in terms() for part in {"loss": term.loss.detach(), **term.sums}.items()]
        return [(name, float(value)) for name, value in parts]

    sums: dict[str, float] = {}
    for name, value in cluster.together(lambda: retry(local)):
        sums[name] = sums.get(name, 0.0) + value
    return sums


@dataclass(frozen=True)
class Part:
    """Parameters with a learning rate of their own, clipped apart from the rest: the policy, or the critic."""

    parameters: Sequence[nn.Parameter]
    learning_rate: float


def constant(step: int) -> float:
    return 1.0


def linear_decay(steps: int) -> Callable[[int], float]:
    """The learning rate's factor at each step from 0: up to 1 in a straight line, then down toward 0."""
    warmup = int(steps * _WARMUP_SHARE)
    return lambda step: (step + 1) / (warmup + 1) if step < warmup else max(steps - step, 0) / (steps - warmup)


class Updater:
    """Adam on the sum of terms over micro-batches and processes."""

    def __init__(
        self,
        parts: Sequence[Part],
        *,
        schedule: Callable[[int], float] = constant,
        max_grad_norm: float = 1.0,
        cluster: Cluster | None = None,
        retry: Retry = lambda work: work(),
    ) -> None:
        self.parts, self.schedule, self.max_grad_norm, self.retry = parts, schedule, max_grad_norm, retry
        self.cluster = cluster or Cluster()
        self.parameters = [parameter for part in parts for parameter in part.parameters]
        self.optimizer = torch.optim.Adam([{"params": part.parameters} for part in parts], fused=True)
        self.applied = self.skipped = self._skipped_in_a_row = 0

    def accumulate(self, terms: Callable[[], Iterable[Term]]) -> dict[str, float]:
        """Leaves the global gradient in the parameters. Returns the global sums, with the `loss`."""

        def backward() -> Iterator[Term]:
            self.optimizer.zero_grad()
            for term in terms():
                term.loss.backward()
                yield term

        sums = total(backward, self.cluster, self.retry)
        for parameter in self.parameters:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        self.cluster.sum_in_place(_gradients(self.parameters))
        return sums

    def apply(self, step: int, loss: float) -> float:
        """Steps along the gradient, unless it or the loss is not finite. Returns the first part's norm."""
        norms = [nn.utils.get_total_norm(_gradients(part.parameters), foreach=True) for part in self.parts]
        if math.isfinite(loss + float(sum(norms))):
            for part, group, norm in zip(self.parts, self.optimizer.param_groups, norms, strict=True):
                if norm > self.max_grad_norm:
                    nn.utils.clip_grads_with_norm_(part.parameters, self.max_grad_norm, norm, foreach=True)
                group["lr"] = part.learning_rate * self.schedule(step)
            self.optimizer.step()
            # The fused step does not mark the weights as changed, and the engine's copies rely on that mark.
            torch.autograd.graph.increment_version(self.parameters)
            self.applied, self._skipped_in_a_row = self.applied + 1, 0
        else:
            self.skipped += 1
            self._skipped_in_a_row += 1
            if self._skipped_in_a_row >= _SKIPS_IN_A_ROW:
                raise UserError(
                    f"the loss or gradient was not finite {_SKIPS_IN_A_ROW} times in a row, and none reached "
                    "the weights: set precision to fp32, or start again in another --out with a lower learning_rate"
                )
        self.optimizer.zero_grad()
        return float(norms[0])

    def tensors(self) -> dict[str, Tensor]:
        """The trainable weights and Adam's state."""
        tensors = {}
        for index, parameter in enumerate(self.parameters):
            for name, value in {"weight": parameter, **self.optimizer.state.get(parameter, {})}.items():
                tensors[f"{index}.{name}"] = value.detach()
        return tensors

    @torch.no_grad()
    def restore(self, tensors: Mapping[str, Tensor]) -> None:
        state: dict[int, dict[str, Tensor]] = defaultdict(dict)
        for key, value in tensors.items():
            index, name = key.split(".")
            if name == "weight":
                self.parameters[int(index)].copy_(value)
            else:
                state[int(index)][name] = value.clone()
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": state})


def _gradients(parameters: Sequence[nn.Parameter]) -> list[Tensor]:
    return [parameter.grad for parameter in parameters if parameter.grad is not None]
