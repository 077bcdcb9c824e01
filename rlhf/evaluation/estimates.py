"""Means with 95% intervals. Each value stands for one prompt, the unit that was drawn at random.

NaN means "not measured". It is left out of every mean, and since it fails every comparison, a
figure that could not be measured never triggers a finding.
"""

import math
from dataclasses import dataclass

import numpy as np
import scipy
from numpy.typing import NDArray

Array = NDArray[np.float64]

TAIL = 0.025


@dataclass(frozen=True)
class Estimate:
    """A value and its 95% interval. `f"{estimate:.1%}"` formats all three."""

    value: float
    low: float
    high: float

    def __bool__(self) -> bool:
        return math.isfinite(self.value)

    def __format__(self, spec: str) -> str:
        if not self:
            return "not measured"
        if math.isnan(self.low) or self.low == self.high:
            return f"{self.value:{spec}}"
        return f"{self.value:{spec}} ({self.low:{spec}} to {self.high:{spec}})"


UNKNOWN = Estimate(math.nan, math.nan, math.nan)


def ratio(totals: Array, counts: Array) -> Array:
    """totals / counts, and NaN where there is nothing to count."""
    return totals / np.where(counts > 0, counts, np.nan)


def by_prompt(table: Array) -> Array:
    """Each prompt's mean over what was measured: [prompts, ...] to [prompts]."""
    rows = table.reshape(len(table), -1)
    return ratio(np.nansum(rows, axis=1), np.isfinite(rows).sum(axis=1))


def share(values: Array, weights: Array | None = None) -> Estimate:
    """The weighted mean of values in [0, 1], such as each prompt's share of wins.

    The interval is a Bayesian bootstrap with one imagined extra prompt, which scores 0 for the lower
    end and 1 for the upper. That prompt stands for whatever the sample was too small to meet, so the
    interval holds where a plain bootstrap shrinks to a point. On 0s and 1s it is Clopper-Pearson's.
    """
    weights = np.ones_like(values) if weights is None else weights
    kept = np.isfinite(values) & (weights > 0)
    if not kept.any():
        return UNKNOWN
    values, weights = values[kept], weights[kept]
    value = float(np.average(values, weights=weights))
    return Estimate(value, min(value, _lower_end(values, weights)), max(value, 1 - _lower_end(1 - values, weights)))


def mean(values: Array) -> Estimate:
    """The mean of values with no known bounds.

    Student's interval falls short on the long side of skewed values such as lengths and KL, so it is
    widened to the interval of `share`, with the extremes that were seen as the bounds.
    """
    values = values[np.isfinite(values)]
    if len(values) < 2:
        return Estimate(float(values[0]), math.nan, math.nan) if len(values) else UNKNOWN
    value, least, span = float(values.mean()), float(values.min()), float(np.ptp(values))
    if span == 0:
        return Estimate(least, least, least)
    margin = float(scipy.special.stdtrit(len(values) - 1, 1 - TAIL) * values.std(ddof=1)) / math.sqrt(len(values))
    skewed = share((values - least) / span)
    return Estimate(
        value, min(value - margin, least + span * skewed.low), max(value + margin, least + span * skewed.high)
    )


def mean_score(table: Array) -> Estimate:
    """The mean of scores [prompts, samples], using the bounds of those that are evidently probabilities."""
    known = table[np.isfinite(table)]
    is_probability = len(known) > 0 and known.min() >= 0 and 0.5 < known.max() <= 1
    return (share if is_probability or is_pass_fail(table) else mean)(by_prompt(table))


def is_pass_fail(table: Array) -> bool:
    known = table[np.isfinite(table)]
    return len(known) > 0 and bool(np.isin(known, (0, 1)).all())


def _lower_end(values: Array, weights: Array) -> float:
    # Heavy prompts decide a weighted mean, so the imagined prompt weighs what a typical unit of weight does.
    weights = np.append(weights, np.average(weights, weights=weights))
    weights /= weights.sum()
    values = np.append(values, 0.0)
    centre = weights @ values
    if centre < 1e-12:
        return 0.0
    # The beta distribution with the bootstrap's mean and variance: no draws, so no seed and no noise.
    variance = weights**2 @ (values - centre) ** 2 / (1 + weights @ weights)
    concentration = centre * (1 - centre) / variance - 1
    return float(scipy.special.betaincinv(centre * concentration, (1 - centre) * concentration, TAIL))
