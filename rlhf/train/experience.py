"""What the online loop asks of an agent and its environment, be the actions tokens or pushes of a cart."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Generic, Protocol, Self, TypeVar

import torch
from torch import Tensor

from rlhf.core.masked import length_mask, unflatten

Trace = TypeVar("Trace")
Trace_contra = TypeVar("Trace_contra", contravariant=True)


@dataclass(frozen=True)
class Experience(Generic[Trace]):
    """One row of experience. Tensors are [decisions], on the CPU."""

    trace: Trace  # the observations and actions; only the agent looks inside
    group: int  # episodes of one rollout that started alike have the same number
    logprobs: Tensor  # of the actions, when they were sampled
    reference_logprobs: Tensor  # equal to `logprobs` where there is no reference
    values: Tensor  # zeros where there is no critic
    rewards: Tensor  # a NaN anywhere leaves the episode out of training
    final_value: float = 0.0  # the critic's value of the next state, if a time limit cut the episode
    masked: bool = False  # it counts in baselines, and has no loss of its own


@dataclass(frozen=True)
class Draw(Generic[Trace]):
    """The episodes of all processes, and whatever their source wants logged."""

    episodes: Sequence[Experience[Trace]]
    metrics: dict[str, float]


@dataclass(frozen=True)
class Decisions:
    """What the agent makes of its past actions now. Tensors are [decisions], row after row."""

    logprobs: Tensor
    entropies: Tensor  # may be zeros unless asked for
    values: Tensor  # zeros where there is no critic


class Agent(Protocol[Trace_contra]):
    def micro_batches(self, traces: Sequence[Trace_contra]) -> Sequence[Sequence[int]]:
        """The rows that this process works on, in pieces that fit its memory."""

    def evaluate(self, traces: Sequence[Trace_contra], *, entropies: bool) -> Decisions:
        """Scores the actions again with the current weights, with gradients."""


class Source(Protocol[Trace]):
    @property
    def horizon(self) -> int:
        """The most decisions that an episode can hold."""

    def collect(self, draw: int) -> Draw[Trace]:
        """Plays and scores the run's `draw`-th batch of episodes with the agent's current weights."""


@dataclass(frozen=True)
class Rows:
    """A base for records whose every field is a tensor with one row an episode."""

    def take(self, rows: Sequence[int], columns: int, device: torch.device) -> Self:
        parts = [getattr(self, field.name)[list(rows)] for field in fields(self)]
        return type(self)(*[(part[:, :columns] if part.dim() == 2 else part).to(device) for part in parts])


@dataclass(frozen=True)
class Batch(Rows):
    """Episodes side by side. `groups` and `final_values` are [rows], the rest [rows, columns]."""

    mask: Tensor
    logprobs: Tensor
    reference_logprobs: Tensor
    values: Tensor
    rewards: Tensor
    groups: Tensor
    final_values: Tensor

    @classmethod
    def of(cls, episodes: Sequence[Experience]) -> Self:
        mask = length_mask([len(episode.logprobs) for episode in episodes])
        return cls(
            mask=mask,
            logprobs=unflatten(torch.cat([episode.logprobs for episode in episodes]), mask),
            reference_logprobs=unflatten(torch.cat([episode.reference_logprobs for episode in episodes]), mask),
            values=unflatten(torch.cat([episode.values for episode in episodes]), mask),
            rewards=unflatten(torch.cat([episode.rewards for episode in episodes]), mask),
            groups=torch.tensor([episode.group for episode in episodes]).unique(return_inverse=True)[1],
            final_values=torch.tensor([episode.final_value for episode in episodes]),
        )
