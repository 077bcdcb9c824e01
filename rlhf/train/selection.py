"""Which weights a run exports: the latest that do as well as any on the validation prompts, within the KL budget."""

import math
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import scipy
from torch import Tensor, nn

from rlhf.core.masked import finite_mean
from rlhf.distributed.sharding import assign, refresh
from rlhf.runtime.signals import held

_AIM, _CLOSE_ENOUGH = 0.97, 0.93  # shares of the budget
_MOST_TRIES = 4
_CONFIDENCE = 0.975  # the end of a 95% interval, as in the report

Weights = dict[str, Tensor]


@dataclass(frozen=True)
class Validation:
    """The figures of a step's weights, after their change from the start was multiplied by `shrink`, at most 1.

    Step 0 is the starting model. `scores` has each prompt's mean reward less penalties.
    """

    step: int
    shrink: float
    scores: Sequence[float] = ()
    reward: float = math.nan
    judge: float = math.nan
    kl: float = math.nan

    def is_clearly_below(self, other: "Validation") -> bool:
        """By a t-test, paired by prompt. Comparing the means alone would mostly pick noise."""
        gaps = [*filter(math.isfinite, (theirs - ours for ours, theirs in zip(self.scores, other.scores, strict=True)))]
        if len(gaps) < 2:
            return False
        error = statistics.stdev(gaps) / math.sqrt(len(gaps))
        return bool(statistics.fmean(gaps) > scipy.special.stdtrit(len(gaps) - 1, _CONFIDENCE) * error)


@dataclass(frozen=True)
class Choice:
    """`weights` are those of `chosen`, and empty for the start. With no `history`, it has yet to be measured."""

    chosen: Validation = Validation(0, 0.0)
    weights: Weights = field(default_factory=dict)
    history: tuple[Validation, ...] = ()  # from the start's on


@dataclass
class Selection:
    """`shrink(factor)` multiplies the policy's change from the start by a factor.

    `measure(step, shrink)` validates the policy's present weights.
    """

    parameters: Mapping[str, nn.Parameter]
    shrink: Callable[[float], None]
    measure: Callable[[int, float], Validation]
    budget: float | None
    choice: Choice = Choice()

    def validate(self, step: int) -> Validation:
        """Returns the present weights' figures. If those are over the budget, a point on their way back competes."""
        live, choice = self._copy(), self.choice
        refresh(self.parameters.values())  # an earlier validation may have failed
        trial = present = self.measure(step, 1.0)
        try:
            if not choice.history:
                choice = self._first_choice(choice)
                self._load(live)
            if self.budget and trial.kl > self.budget:
                trial, weights = self._fitted(trial, self.budget)
            else:
                weights = live
            self.choice = self._offer(choice, trial, weights)
        finally:
            with held():
                self._assign(live)
        refresh(self.parameters.values())
        return present

    @contextmanager
    def at_start(self) -> Iterator[None]:
        """The policy is the starting model meanwhile."""
        live = self._copy()
        try:
            self.shrink(0.0)
            yield
        finally:
            with held():
                self._assign(live)
        refresh(self.parameters.values())  # all processes do this together, so not after an error

    def adopt(self) -> None:
        self._load(self.choice.weights) if self.choice.weights else self.shrink(0.0)

    def reason(self, last_step: int) -> str:
        """Why the chosen step was chosen, and how it compares with the start."""
        chosen, start = self.choice.chosen, self.choice.history[0]
        later = [trial for trial in self.choice.history if trial.step > chosen.step]
        causes = dict.fromkeys(
            "scored clearly lower" if self._fits(each) else "was over the KL budget" for each in later
        )
        if chosen.step == 0:
            return f"the starting model, since every validation {' or '.join(causes)}: training did not help"
        why = "the last step" if chosen.step == last_step else f"every later validation {' or '.join(causes)}"
        if chosen.shrink < 1:
            why += f", with its change scaled by {chosen.shrink:.2f} to fit the KL budget"
        doubt = "" if start.is_clearly_below(chosen) else ", which is no clear gain"
        return f"{why}; reward {chosen.reward:.3f} from {start.reward:.3f}{doubt}, at {chosen.kl:.2f} nats"

    def _first_choice(self, unmeasured: Choice) -> Choice:
        """Measures the start, and any weights that were chosen by a reward whose code has changed since."""
        self.shrink(0.0)
        choice = Choice(start := self.measure(0, 0.0), {}, (start,))
        if not unmeasured.weights:
            return choice
        self._load(unmeasured.weights)
        return self._offer(choice, self.measure(unmeasured.chosen.step, unmeasured.chosen.shrink), unmeasured.weights)

    def _fitted(self, trial: Validation, budget: float) -> tuple[Validation, Weights]:
        fitted, power = None, 2.0  # near the start, KL grows as the distance squared
        for _ in range(_MOST_TRIES):
            before, factor = trial.kl, min((_AIM * budget / trial.kl) ** (1 / power), 1 / trial.shrink)
            self.shrink(factor)
            trial = self.measure(trial.step, min(1.0, trial.shrink * factor))
            if trial.kl <= budget:
                fitted = trial, self._copy()
            if not trial.kl > 0 or factor == 1 or _CLOSE_ENOUGH * budget <= trial.kl <= budget:
                break
            power = max(0.5, math.log(trial.kl / before) / math.log(factor))
        return fitted or (trial, {})

    def _fits(self, trial: Validation) -> bool:
        return trial.step == 0 or self.budget is None or trial.kl <= self.budget

    def _offer(self, choice: Choice, trial: Validation, weights: Weights) -> Choice:
        """A new validation becomes the choice, or leaves it as it was. One that got no score cannot be judged worse."""
        history = (*(each for each in choice.history if each.step != trial.step), trial)
        scored = [each for each in history if self._fits(each) and math.isfinite(finite_mean(each.scores))]
        best = max(scored, key=lambda each: finite_mean(each.scores), default=trial)
        if self._fits(trial) and not trial.is_clearly_below(best):
            return Choice(trial, weights, history)
        return Choice(choice.chosen, choice.weights, history)

    def _copy(self) -> Weights:
        return {name: parameter.detach().to("cpu", copy=True) for name, parameter in self.parameters.items()}

    def _load(self, weights: Weights) -> None:
        self._assign(weights)
        refresh(self.parameters.values())

    def _assign(self, weights: Weights) -> None:
        """Needs no other process, so it is safe after an error."""
        for name, parameter in self.parameters.items():
            assign(parameter, weights[name])
