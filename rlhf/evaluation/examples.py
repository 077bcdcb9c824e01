"""The completions that the report shows side by side."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rlhf.evaluation.candidates import Candidate, ScoredCompletion
from rlhf.evaluation.estimates import Array, by_prompt

SHOWN = 3


@dataclass(frozen=True)
class SideBySide:
    prompt: str
    gain: float  # in the prompt's mean score
    reference: ScoredCompletion
    model: ScoredCompletion


@dataclass(frozen=True)
class Examples:
    """The extremes mislead on their own, so `unselected` holds prompts chosen without regard to scores."""

    unselected: list[SideBySide]
    gains: list[SideBySide]
    losses: list[SideBySide]


def pick_examples(prompts: Sequence[str], reference: Candidate, model: Candidate, judged: bool) -> Examples:
    before, after = (side.judgements if judged else side.rewards for side in (reference, model))
    gains = by_prompt(after) - by_prompt(before)

    def typical(row: int) -> SideBySide:
        theirs, ours = reference.samples[row][_central(before[row])], model.samples[row][_central(after[row])]
        return SideBySide(prompts[row], float(gains[row]), theirs, ours)

    spread = np.unique(np.linspace(0, len(prompts) - 1, SHOWN).astype(int))
    return Examples(
        unselected=[
            SideBySide(prompts[row], float(gains[row]), reference.samples[row][0], model.samples[row][0])
            for row in spread
        ],
        gains=[typical(row) for row in np.argsort(-gains)[:SHOWN] if gains[row] > 0],
        losses=[typical(row) for row in np.argsort(gains)[:SHOWN] if gains[row] < 0],
    )


def _central(scores: Array) -> int:
    return int(np.nanargmin(np.abs(scores - np.nanmean(scores))))
