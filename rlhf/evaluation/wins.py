"""How often one model's completions beat another's, and how much of that is owed to length."""

from dataclasses import dataclass

import numpy as np
import scipy

from rlhf.evaluation.estimates import TAIL, UNKNOWN, Array, Estimate, by_prompt, mean, ratio, share

# Pairs are matched within these bands of the ratio of their lengths; equal lengths need no match.
LENGTH_BANDS = (1.1, 1.25, 1.5, 2.0, 3.0)
MIN_OVERLAP = 0.1
MIN_MATCHED_PROMPTS = 5


@dataclass(frozen=True)
class Contest:
    """A model against the reference, by one scorer."""

    win_rate: Estimate
    controlled: Estimate  # the win rate controlled for length; unknown where lengths overlap too little
    overlap: float  # the share of pairs that could be matched for length
    gain: Estimate  # in the mean score
    gain_from_length: Estimate  # what the change of length alone predicts


def contest(scores: Array, reference_scores: Array, lengths: Array, reference_lengths: Array) -> Contest:
    """Play each completion against every reference completion to its prompt. All tables are [prompts, samples]."""
    wins = outcome(scores[:, :, None] - reference_scores[:, None, :])
    # Ten more tokens matter more to a short completion than to a long one. The 1 makes room for an empty completion.
    sizes, reference_sizes = np.log1p(lengths), np.log1p(reference_lengths)
    log_ratios = sizes[:, :, None] - reference_sizes[:, None, :]
    played = np.isfinite(wins)
    weights = _balance(np.where(played, log_ratios, np.nan))
    matched = weights.sum(axis=(1, 2))
    overlap = float(matched.sum() / max(played.sum(), 1))
    enough = min(MIN_MATCHED_PROMPTS, played.any(axis=(1, 2)).sum())
    can_control = overlap >= MIN_OVERLAP and np.count_nonzero(matched) >= enough
    matched_wins = ratio(np.nansum(weights * wins, axis=(1, 2)), matched)
    return Contest(
        win_rate=share(by_prompt(wins)),
        controlled=share(matched_wins, matched) if can_control else UNKNOWN,
        overlap=overlap,
        gain=mean(by_prompt(scores) - by_prompt(reference_scores)),
        gain_from_length=_gain_from_length(scores, reference_scores, sizes, reference_sizes),
    )


def outcome(margins: Array) -> Array:
    """1 for a win, 0 for a loss, a half for a tie, and NaN where either side has no score."""
    return (np.sign(margins) + 1) / 2


def _balance(log_ratios: Array) -> Array:
    """Weights under which the model's completion is as often the longer as the shorter, by the same factor.

    A scorer that sees only length then gives exactly 50%. Unlike a regression on length, this never
    extrapolates: a band in which one model is always the longer gets no weight.
    """
    weights = (log_ratios == 0).astype(float)
    bands = np.digitize(np.abs(log_ratios), np.log(LENGTH_BANDS))
    for band in range(len(LENGTH_BANDS) + 1):
        sides = (bands == band) & (log_ratios > 0), (bands == band) & (log_ratios < 0)
        fewer = min(side.sum() for side in sides)
        for side in sides:
            weights[side] = fewer / max(side.sum(), 1)
    return weights


def _gain_from_length(scores: Array, reference_scores: Array, sizes: Array, reference_sizes: Array) -> Estimate:
    """The slope of score on log length among one model's own completions, times the change in log length.

    This does extrapolate, so the verdict turns to it only where the lengths cannot be matched.
    """
    ours, theirs = _deviations(sizes, scores), _deviations(reference_sizes, reference_scores)
    size, score = np.concatenate([ours, theirs], axis=1)
    if len(size) < 3 or np.ptp(size) == 0:
        return UNKNOWN
    fit = scipy.stats.linregress(size, score)
    change = sizes.mean() - reference_sizes.mean()
    value = float(fit.slope * change)
    margin = float(scipy.stats.t.isf(TAIL, len(size) - 2) * np.nan_to_num(fit.stderr) * abs(change))
    return Estimate(value, value - margin, value + margin)


def _deviations(sizes: Array, scores: Array) -> Array:
    """[2, comparisons]: how length and score differ between completions that share a model and a prompt.

    With one sample a prompt there are no such completions, and completions to different prompts stand in.
    """
    pairs = np.stack([sizes, scores])
    if pairs.shape[2] == 1:
        pairs = pairs.transpose(0, 2, 1)
    # Disjoint pairs of completions keep the comparisons independent, as the slope's interval assumes.
    half = pairs.shape[2] // 2
    steps = (pairs[:, :, :half] - pairs[:, :, half : 2 * half]).reshape(2, -1)
    return steps[:, np.isfinite(steps).all(axis=0)]
