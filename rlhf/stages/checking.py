"""The checks on held-out prompts during RL."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from rlhf.core.masked import finite_mean
from rlhf.data import EncodedPrompt
from rlhf.evaluation import Sample
from rlhf.generation import Sampler
from rlhf.stages.examiner import Examiner
from rlhf.stages.selection import Checked, Selection

MOST_PROMPTS = 64
_REPLIES, _MOST_REPLIES_A_PROMPT = 128, 16
_FEWEST_TO_RANK_BY = 8  # prompts; with fewer, scores are too noisy to prefer earlier weights


def replies_for_each(prompts: int) -> int:
    return min(_MOST_REPLIES_A_PROMPT, _REPLIES // max(prompts, 1))


@dataclass(frozen=True)
class Checker:
    """`penalty(tokens, stopped)` is what training takes from a reply's reward."""

    sampler: Sampler
    prompts: Sequence[EncodedPrompt]
    examiner: Examiner
    selection: Selection
    penalty: Callable[[int, bool], float]
    seed: int

    def __call__(self, step: int, *, last: bool) -> dict[str, float]:
        """Offers the present weights to the selection, and returns their metrics."""
        groups = self._sample()
        self.selection.check(
            self._summary(groups, step, 1.0), lambda shrink: self._summary(self._sample(), step, shrink), last=last
        )
        names = ("reward", "kl", "judge") if self.examiner.judge else ("reward", "kl")
        return {f"eval_{name}": finite_mean([getattr(each, name) for row in groups for each in row]) for name in names}

    def _sample(self) -> list[list[Sample]]:
        """Every check uses the same random numbers, so that checks differ mostly by their weights."""
        seeds = [(self.seed, 0, index) for index in range(len(self.prompts))]
        return [examined.samples for examined in self.examiner(self.sampler, self.prompts, seeds)]

    def _summary(self, groups: list[list[Sample]], step: int, shrink: float) -> Checked:
        scores = [*filter(math.isfinite, (finite_mean([*map(self._merit, row)]) for row in groups))]
        error = statistics.stdev(scores) / math.sqrt(len(scores)) if len(scores) >= _FEWEST_TO_RANK_BY else math.inf
        return Checked(
            step, shrink, finite_mean(scores), error, finite_mean([each.kl for row in groups for each in row])
        )

    def _merit(self, sample: Sample) -> float:
        return sample.reward - self.penalty(sample.tokens, sample.stopped) if sample.judge is None else sample.judge
