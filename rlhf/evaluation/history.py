"""A run's metrics by name, and whether one of them has moved beyond its noise."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from rlhf.evaluation.estimates import Array

FEWEST_STEPS = 10  # from which a trend is read
_BEYOND_DOUBT = 8.0  # standard errors


@dataclass(frozen=True)
class History:
    """A column for each metric and a row for each step, with NaN where a step lacks the metric."""

    columns: Mapping[str, Array]

    @classmethod
    def of(cls, lines: Sequence[Mapping[str, float | None]]) -> Self:
        names = dict.fromkeys(name for line in lines for name in line)
        return cls({name: np.array([line.get(name) for line in lines], dtype=float) for name in names})

    def __len__(self) -> int:
        return max(map(len, self.columns.values()), default=0)

    def __getitem__(self, name: str) -> Array:
        """The metric's values, at the steps that have one."""
        return self.points(name, name)[0]

    def points(self, x: str, y: str) -> tuple[Array, Array]:
        """Two metrics, at the steps that have both."""
        if x not in self.columns or y not in self.columns:
            return np.empty(0), np.empty(0)
        known = np.isfinite(self.columns[x]) & np.isfinite(self.columns[y])
        return self.columns[x][known], self.columns[y][known]

    def lately(self, name: str) -> float:
        """The mean over the last tenth of the steps, or the last five. NaN if the metric was never logged."""
        values = self[name]
        return float(values[-max(5, len(values) // 10) :].mean()) if len(values) else math.nan

    def total(self, name: str) -> float:
        return float(self[name].sum())


@dataclass(frozen=True)
class Change:
    """The means of an earlier and a later stretch. NaN, which fails every comparison, where there is too little."""

    before: float = math.nan
    after: float = math.nan
    error: float = math.nan  # the standard error of their difference

    @classmethod
    def between(cls, earlier: Array, later: Array, noise: float) -> Self:
        return cls(float(earlier.mean()), float(later.mean()), noise * math.sqrt(1 / len(earlier) + 1 / len(later)))

    @property
    def size(self) -> float:
        return self.after - self.before

    @property
    def z(self) -> float:
        """The size in standard errors. The floor keeps the rounding of a constant from counting as a change."""
        return self.size / max(self.error, 1e-6 * abs(self.before), 1e-12)


def noise(values: Array) -> float:
    """One value's standard deviation, as it counts in a mean of many.

    It is taken from second differences, which a smooth trend leaves almost untouched. Neighbouring steps share their
    weights and so some of their noise, so long logs are first averaged in blocks.
    """
    if len(values) < 3:
        return math.nan
    block = min(max(1, len(values) // 20), 4)
    means = np.convolve(values, np.ones(block) / block, "valid")
    bends = means[2 * block :] - 2 * means[block:-block] + means[: -2 * block]
    return math.sqrt(block * np.mean(bends**2) / 6)


def rise(values: Array) -> Change:
    """From the start to the last quarter.

    Many runs do most of their learning at once. So the start is the shortest stretch that puts a rise beyond doubt,
    or else the one, up to a quarter, that shows it best.
    """
    if len(values) < FEWEST_STEPS:
        return Change()
    quarter, deviation = max(3, len(values) // 4), noise(values)
    sizes = sorted({max(3, quarter // 4**power) for power in range(8)})
    # With several stretches to choose from, one will look good by chance, so the short ones are held to more.
    changes = [Change.between(values[:n], values[-quarter:], deviation * (1 if n == quarter else 1.3)) for n in sizes]
    return max(changes, key=lambda change: min(change.z, _BEYOND_DOUBT))


def fall(values: Array, stretch: int, deviation: float) -> tuple[int, Change]:
    """From the best stretch of this many values to the last one, with the index of the best one's middle."""
    sums = np.cumsum(np.append(0, values))
    best = int(np.argmax(sums[stretch:] - sums[:-stretch]))
    return best + stretch // 2, Change.between(values[best : best + stretch], values[-stretch:], deviation)
