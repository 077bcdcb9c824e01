"""The course of a run: whether its reward or loss has improved, relapsed, or had time to and not moved."""

import math
from functools import cached_property

from rlhf.evaluation.history import FEWEST_STEPS, Change, fall, noise, rise
from rlhf.evaluation.run_log import RunLog

CLEAR, CERTAIN = 3.0, 5.0  # standard errors; the second is for a fall from the best stretch, which noise flatters
HOPEFUL = 2.0
STEPS_TO_LEARN = 20  # after the warm-up


class Course:
    """`values` are the reward, or minus the loss, so that up is better."""

    def __init__(self, run: RunLog) -> None:
        self.history, self.settings, self.is_rl = run.history, run.settings, run.job == "rl"
        self.objective, self.sign = ("reward", 1) if self.is_rl else ("loss", -1)
        self.steps, values = run.history.points("step", self.objective)
        self.values = self.sign * values
        self.gain = rise(self.values)

    @cached_property
    def relapse(self) -> tuple[int, Change] | None:
        """The step of the peak and the fall since, if that has undone over half of what was gained."""
        if len(self.values) < FEWEST_STEPS:
            return None
        stretch = max(4, len(self.values) // 10)
        peak, change = fall(self.values, stretch, noise(self.values))
        is_large = -change.size > (change.before - min(self.gain.before, self.values[:stretch].mean())) / 2
        return (int(self.steps[peak]), change) if change.z < -self._threshold(CERTAIN) and is_large else None

    @cached_property
    def accuracy(self) -> Change:
        """On pairs, from chance to the later half. A few wrong labels drown the loss's fall, but not this rise."""
        if len(values := self.history["accuracy"]) < FEWEST_STEPS:
            return Change()
        later = values[len(values) // 2 :]
        return Change(0.5, float(later.mean()), noise(values) / math.sqrt(len(later)))

    def _gains(self, errors: float) -> bool:
        return (self.gain.z > errors or self.accuracy.z > errors) and not self.relapse

    @property
    def learns(self) -> bool:
        return self._gains(self._threshold(CLEAR))

    @property
    def is_stuck(self) -> bool:
        rates = self.history["learning_rate"]
        warm_up = int(rates.argmax()) if len(rates) else 0
        return not self._gains(HOPEFUL) and len(self.history) - warm_up >= STEPS_TO_LEARN

    @property
    def is_within_noise(self) -> bool:
        return not self.relapse and abs(self.gain.z) <= self._threshold(CLEAR)

    def _threshold(self, errors: float) -> float:
        """In a short log the noise is itself uncertain. This is the first term of Student's correction for that."""
        return errors * (1 + (errors**2 + 1) / (2 * max(len(self.values), 1)))

    def between(self, change: Change) -> str:
        return f"from {self.sign * change.before:.3g} to {self.sign * change.after:.3g}"
