"""What an evaluation takes in: each model's scored completions, by prompt."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rlhf.evaluation.estimates import Array


@dataclass(frozen=True)
class ScoredCompletion:
    """One completion. A score is NaN where its function gave none, and `judge` is None without a judge."""

    text: str
    tokens: int
    stopped: bool
    reward: float
    judge: float | None
    kl: float  # to the reference, in nats, summed over the completion
    components: Mapping[str, float] = field(default_factory=dict)
    messages: Sequence[Mapping[str, Any]] | None = None  # of an episode with turns
    counts: Mapping[str, int] | None = None  # its turns, tool_calls, tool_errors and tool_timeouts


@dataclass(frozen=True)
class Candidate:
    """A model as the report sees it. Every prompt has the same number of samples."""

    name: str
    samples: Sequence[Sequence[ScoredCompletion]]
    perplexity: float | None  # on held-out text
    fluency: float  # the samples' mean negative log-likelihood per token under the reference
    history: Sequence[Mapping[str, float | None]] = ()  # the lines of its run's metrics.jsonl

    def table(self, read: Callable[[ScoredCompletion], float | None]) -> Array:
        """One number a completion, [prompts, samples], with NaN for whatever is missing or infinite."""
        values = np.array([[read(sample) for sample in group] for group in self.samples], dtype=float)
        return np.where(np.isfinite(values), values, np.nan)

    @property
    def rewards(self) -> Array:
        return self.table(lambda sample: sample.reward)

    @property
    def judgements(self) -> Array:
        return self.table(lambda sample: sample.judge)

    @property
    def lengths(self) -> Array:
        return self.table(lambda sample: sample.tokens)

    @property
    def components(self) -> dict[str, Array]:
        def column(name: str) -> Array:
            return self.table(lambda sample: sample.components.get(name))

        names = dict.fromkeys(name for group in self.samples for sample in group for name in sample.components)
        return {name: column(name) for name in names}

    @property
    def texts(self) -> list[list[str]]:
        return [[sample.text for sample in group] for group in self.samples]
