"""A reward model's figures on held-out pairs: accuracy, calibration, length bias and worst mistakes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import scipy
from numpy.typing import NDArray

from rlhf.errors import UserError
from rlhf.evaluation.estimates import Array, Estimate, mean, ratio, share
from rlhf.evaluation.wins import outcome

CONFIDENCE_EDGES = (0.6, 0.7, 0.8, 0.9)
LENGTH_BINS = 6
MISTAKES_SHOWN = 5


@dataclass(frozen=True)
class ScoredPair:
    """A held-out preference. Scores are Bradley-Terry logits: P(chosen) = sigmoid(their difference)."""

    group: int  # which prompt
    prompt: str
    chosen: str
    rejected: str
    chosen_score: float
    rejected_score: float
    chosen_tokens: int
    rejected_tokens: int


@dataclass(frozen=True)
class CalibrationBin:
    confidence: float  # the mean probability given to the answer that the model prefers
    accuracy: Estimate
    pairs: int


@dataclass(frozen=True)
class LengthBin:
    tokens: float
    score: Estimate
    answers: int


@dataclass(frozen=True)
class RewardFigures:
    """A reward model on held-out pairs. The names are those of report.json."""

    accuracy: Estimate
    longer_wins: Estimate  # the accuracy of always picking the longer answer
    beats_length: Estimate  # above a half where the model is right more often than the better length rule
    accuracy_chosen_longer: Estimate
    accuracy_chosen_shorter: Estimate
    prefers_longer: Estimate
    length_correlation: float
    loss: float
    confidence: float
    calibration_error: float
    pairs: int
    prompts: int
    unscored: int
    calibration: list[CalibrationBin]
    score_by_length: list[LengthBin]
    mistakes: list[ScoredPair]


def measure_pairs(pairs: Sequence[ScoredPair]) -> RewardFigures:
    """Every pair counts once, and intervals resample whole prompts."""
    scored = [pair for pair in pairs if math.isfinite(pair.chosen_score - pair.rejected_score)]
    if not scored:
        raise UserError(f"None of the {len(pairs)} pairs has finite scores, so there is nothing to assess.")
    prompts, groups = np.unique([pair.group for pair in scored], return_inverse=True)
    margins = np.array([pair.chosen_score - pair.rejected_score for pair in scored], dtype=float)
    extra_tokens = np.array([pair.chosen_tokens - pair.rejected_tokens for pair in scored], dtype=float)
    correct, longer, confidence = outcome(margins), outcome(extra_tokens), scipy.special.expit(np.abs(margins))

    def rate(outcomes: Array, where: NDArray[np.bool_] | slice = slice(None)) -> Estimate:
        counts = np.bincount(groups[where]).astype(float)
        return share(ratio(np.bincount(groups[where], outcomes[where]).astype(float), counts), counts)

    bins = np.digitize(confidence, CONFIDENCE_EDGES)
    calibration = [
        CalibrationBin(float(confidence[inside].mean()), rate(correct, inside), int(inside.sum()))
        for inside in (bins == index for index in np.unique(bins))
    ]
    length_rule = longer if longer.mean() >= 0.5 else 1 - longer
    asked, tokens, scores = _distinct_answers(scored)
    varied = np.ptp(tokens) > 0 and np.ptp(scores) > 0
    return RewardFigures(
        accuracy=rate(correct),
        longer_wins=rate(longer),
        beats_length=rate((1 + correct - length_rule) / 2),
        accuracy_chosen_longer=rate(correct, extra_tokens > 0),
        accuracy_chosen_shorter=rate(correct, extra_tokens < 0),
        prefers_longer=rate(outcome(margins * extra_tokens)),
        length_correlation=float(scipy.stats.spearmanr(tokens, scores).statistic) if varied else math.nan,
        loss=float(-scipy.special.log_expit(margins).mean()),
        confidence=float(confidence.mean()),
        calibration_error=sum(b.pairs * abs(b.confidence - b.accuracy.value) for b in calibration) / len(scored),
        pairs=len(scored),
        prompts=len(prompts),
        unscored=len(pairs) - len(scored),
        calibration=calibration,
        score_by_length=_length_bins(asked, tokens, scores),
        mistakes=[scored[index] for index in np.argsort(margins)[:MISTAKES_SHOWN] if margins[index] < 0],
    )


def _distinct_answers(pairs: Sequence[ScoredPair]) -> Array:
    """[3, answers]: prompt, tokens and score. An answer that is in many pairs counts once."""
    chosen = {(pair.group, pair.chosen_tokens, pair.chosen): pair.chosen_score for pair in pairs}
    rejected = {(pair.group, pair.rejected_tokens, pair.rejected): pair.rejected_score for pair in pairs}
    return np.array([(*key[:2], score) for key, score in (chosen | rejected).items()], dtype=float).T


def _length_bins(prompts: Array, tokens: Array, scores: Array) -> list[LengthBin]:
    def summarise(inside: NDArray[np.bool_]) -> LengthBin:
        _, groups, counts = np.unique(prompts[inside], return_inverse=True, return_counts=True)
        score = mean(np.bincount(groups, scores[inside]) / counts)
        return LengthBin(float(tokens[inside].mean()), score, int(inside.sum()))

    bins = np.digitize(tokens, np.quantile(tokens, np.arange(1, LENGTH_BINS) / LENGTH_BINS))
    return [summarise(bins == index) for index in np.unique(bins)]
