"""The checks on validation prompts during RL."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from rlhf.commands.examiner import Examiner
from rlhf.commands.selection import Checked
from rlhf.core.masked import finite_mean
from rlhf.data import EncodedPrompt
from rlhf.generation import Sampler

MOST_PROMPTS = 64
FEWEST_PROMPTS = 3  # with fewer, a check of the last step could show almost nothing
_REPLIES, _MOST_REPLIES_A_PROMPT = 128, 16


def replies_for_each(prompts: int) -> int:
    return min(_MOST_REPLIES_A_PROMPT, _REPLIES // max(prompts, 1))


@dataclass(frozen=True)
class Checker:
    """`penalty(tokens, stopped)` is what training takes from a reply's reward."""

    sampler: Sampler
    prompts: Sequence[EncodedPrompt]
    examiner: Examiner
    penalty: Callable[[Any], float]
    seed: int

    def __call__(self, step: int, shrink: float) -> Checked:
        """Every check uses the same random numbers, so that checks differ mostly by their weights."""
        seeds = [(self.seed, 0, index) for index in range(len(self.prompts))]
        groups = [examined.samples for examined in self.examiner(self.sampler, self.prompts, seeds)]
        samples = [sample for group in groups for sample in group]
        return Checked(
            step,
            shrink,
            [finite_mean([each.reward - self.penalty(each) for each in row]) for row in groups],
            reward=finite_mean([each.reward for each in samples]),
            judge=finite_mean([math.nan if each.judge is None else each.judge for each in samples]),
            kl=finite_mean([each.kl for each in samples]),
        )
