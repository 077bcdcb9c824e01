"""The one update step: micro-batches to a gradient, and the gradient to new weights."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from rlhf.distributed import sharding
from rlhf.distributed.cluster import Cluster
from rlhf.distributed.gradients import GradientSum
from rlhf.errors import UserError
from rlhf.runtime.checkpoints import State

_SKIPS_IN_A_ROW = 5
_WARMUP_SHARE = 0.05
_CURVES: dict[str, Callable[[float], float]] = {  # of the share of the steps that is left
    "linear": lambda left: left,
    "cosine": lambda left: (1 - math.cos(math.pi * left)) / 2,
    "constant": lambda left: 1.0,
}


@dataclass(frozen=True)
class Term:
    """A micro-batch's part of the loss, already weighted by global counts, and its parts of some sums.

    If it `is_last` on its process, gradients are summed over processes during its backward pass, and not after it.
    """

    loss: Tensor
    sums: Mapping[str, Tensor | float]
    is_last: bool = False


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
class ParameterGroup:
    """Parameters with a learning rate of their own, clipped apart from the rest: the model's, or the critic's."""

    name: str
    parameters: Mapping[str, nn.Parameter]
    learning_rate: float
    weight_decay: float = 0.0  # of matrices; biases and norms have none


def constant(step: int) -> float:
    return 1.0


def learning_rate_schedule(kind: str, steps: int, warmup: float | None = None) -> Callable[[int], float]:
    """The learning rate's factor at each step from 0: up to 1 in a straight line, then along the `kind` of curve.

    `warmup` counts steps, or below 1 is their share.
    """
    warmup = _WARMUP_SHARE * (kind != "constant") if warmup is None else warmup
    rise, curve = int(warmup * steps if warmup < 1 else warmup), _CURVES[kind]
    return lambda step: (step + 1) / (rise + 1) if step < rise else curve(max(steps - step, 0) / max(steps - rise, 1))


def linear_decay(steps: int) -> Callable[[int], float]:
    return learning_rate_schedule("linear", steps)


class Updater:
    """AdamW on the sum of terms over micro-batches and processes."""

    def __init__(
        self,
        groups: Sequence[ParameterGroup],
        *,
        schedule: Callable[[int], float] = constant,
        max_grad_norm: float = 1.0,
        cluster: Cluster | None = None,
        retry: Retry = lambda work: work(),
    ) -> None:
        self.groups, self.schedule, self.max_grad_norm, self.retry = groups, schedule, max_grad_norm, retry
        self.cluster = cluster or Cluster()
        self.named = {f"{group.name}.{name}": each for group in groups for name, each in group.parameters.items()}
        self.parameters = list(self.named.values())
        self.optimizer = torch.optim.AdamW([options for group in groups for options in _options(group)], fused=True)
        self.applied = self.skipped = self._skipped_in_a_row = 0
        self.before_update: Callable[[], None] = lambda: None
        sharding.share_streams(sharding.units_of(self.parameters))
        self._allocate_state()

    def _allocate_state(self) -> None:
        """Gradients and moments, once. Adam would wait for its first step, which cannot be retried if memory ends."""
        try:
            for parameter in self.parameters:
                parameter.grad = torch.zeros_like(parameter)
                moments = {kind: torch.zeros_like(parameter) for kind in ("exp_avg", "exp_avg_sq")}
                self.optimizer.state[parameter] = {"step": sharding.local(parameter).new_zeros(()), **moments}
        except torch.OutOfMemoryError:
            raise UserError(
                "the gradients and Adam's state do not fit in GPU memory: use LoRA or a smaller model"
            ) from None

    def accumulate(self, terms: Callable[[], Iterable[Term]]) -> dict[str, float]:
        """Leaves the global gradient in the parameters. Returns the global sums, with the `loss`."""
        gradient, is_spoiled = GradientSum(self.parameters, self.cluster), False

        def backward() -> Iterator[Term]:
            nonlocal is_spoiled
            is_spoiled |= gradient.has_begun  # a retry, after the others have had some of the first try
            # The optimizer's `zero_grad` cannot mix sharded and whole gradients.
            torch._foreach_zero_([*map(sharding.local, _gradients(self.parameters))])
            had_last = False
            for term in terms():
                assert not had_last, "a term came after the last"
                gradient.backward(term.loss, is_last=(had_last := term.is_last))
                yield term

        def to_the_end(work: Callable[[], Any]) -> Any:
            try:
                result = self.retry(work)
            except UserError:
                gradient.finish()  # the others learn of the error after their exchanges
                raise
            gradient.finish()
            return result

        sums = total(backward, self.cluster, to_the_end)
        return self.accumulate(terms) if any(self.cluster.gather([is_spoiled])) else sums

    def apply(self, step: int, loss: float) -> float:
        """Steps along the gradient, unless it or the loss is not finite. Returns the first group's norm."""
        norms = [self._norm(group) for group in self.groups]
        if math.isfinite(loss + float(sum(norms))):
            self.before_update()
            for group, norm in zip(self.groups, norms, strict=True):
                if norm > self.max_grad_norm:
                    nn.utils.clip_grads_with_norm_(group.parameters.values(), self.max_grad_norm, norm, foreach=True)
            for options in self.optimizer.param_groups:
                options["lr"] = options["peak_lr"] * self.schedule(step)
            self.optimizer.step()
            # The fused step does not mark the weights as changed, and the engine's copies rely on that mark.
            torch.autograd.graph.increment_version(self.parameters)
            sharding.refresh(self.parameters)
            self.applied, self._skipped_in_a_row = self.applied + 1, 0
        else:
            self.skipped += 1
            self._skipped_in_a_row += 1
            if self._skipped_in_a_row >= _SKIPS_IN_A_ROW:
                raise UserError(
                    f"the loss or gradient was not finite {_SKIPS_IN_A_ROW} times in a row, and none reached "
                    "the weights: set precision to fp32, or start again in another --out with a lower learning_rate"
                )
        return float(norms[0])

    def _norm(self, group: ParameterGroup) -> Tensor:
        gradients = _gradients(group.parameters.values())
        norm = nn.utils.get_total_norm([*map(sharding.local, gradients)], foreach=True)
        if any(map(sharding.is_sharded, gradients)):
            return norm.new_tensor(math.hypot(*self.cluster.gather([float(norm)])))
        return norm

    def tensors(self) -> dict[str, Tensor]:
        """The trainable weights and Adam's state, under keys such as `exp_avg/model.lm_head.weight`."""
        return {
            f"{kind}/{name}": value.detach()
            for name, parameter in self.named.items()
            for kind, value in {"weight": parameter, **self.optimizer.state[parameter]}.items()
        }

    def state_dict(self) -> State:
        return {"skipped": self.skipped, **self.tensors()}

    def load_state_dict(self, state: State) -> None:
        """Adam's state may be absent, from a run that had skipped all its updates. It needs no other process."""
        live = self.tensors()
        kinds = tuple({key.partition("/")[0] + "/" for key in live})
        tensors = {key: value for key, value in state.items() if key.startswith(kinds)}
        copy_tensors(tensors, live, [f"weight/{name}" for name in self.named])
        self.skipped = state["skipped"]


def copy_tensors(stored: Mapping[str, Tensor], live: Mapping[str, Tensor], needed: Iterable[str]) -> None:
    """Refuses a checkpoint that has other tensors than the `live` ones, or lacks one that is `needed`."""
    for key in sorted({*stored, *needed}):
        if key not in live or key not in stored or live[key].shape != stored[key].shape:
            raise UserError(f"the checkpoint does not match the model: they differ in {key}")
    for key, value in stored.items():
        sharding.assign(live[key], value)


def _options(group: ParameterGroup) -> Iterator[dict[str, Any]]:
    for decays in (True, False):
        if parameters := [each for each in group.parameters.values() if (each.dim() > 1) == decays]:
            yield {"params": parameters, "peak_lr": group.learning_rate, "weight_decay": group.weight_decay * decays}


def _gradients(parameters: Iterable[nn.Parameter]) -> list[Tensor]:
    return [parameter.grad for parameter in parameters if parameter.grad is not None]
