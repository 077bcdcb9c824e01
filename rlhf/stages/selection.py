"""Which weights a run exports: the best on held-out prompts, brought to the KL budget."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

_AIM, _CLOSE_ENOUGH = 0.97, 0.93  # shares of the budget
_LEAST_TO_STRETCH = 0.4  # from further short of the budget, a straight line would be a guess
_MOST_TRIES = 4


@dataclass(frozen=True)
class Checked:
    """Held-out figures of a step's weights, after their change from the start was multiplied by `shrink`.

    `score` is the judge's or else the reward's, and `error` its standard error.
    """

    step: int
    shrink: float
    score: float
    error: float
    kl: float


def choose(checks: Sequence[Checked], budget: float | None) -> Checked:
    """The latest check within the budget that is not clearly worse than the best of those.

    Taking the highest score outright would mostly pick noise. With none in the budget, the closest is taken.
    """
    within = [check for check in checks if budget is None or check.kl <= budget]
    if not within:
        return min(checks, key=lambda check: check.kl)
    best = max(within, key=lambda check: check.score)
    return [check for check in within if check.score >= best.score - math.hypot(best.error, check.error)][-1]


@dataclass
class Selection:
    """Keeps a copy of the chosen weights. A new check either becomes the choice or leaves it as it was.

    `shrink(factor)` multiplies the policy's change from the start by a factor.
    """

    parameters: Mapping[str, nn.Parameter]
    shrink: Callable[[float], None]
    budget: float | None
    checks: list[Checked] = field(default_factory=list)
    weights: dict[str, Tensor] = field(default_factory=dict)

    @property
    def chosen(self) -> Checked:
        return choose(self.checks, self.budget)

    def check(self, check: Checked, measure: Callable[[float], Checked], *, last: bool = False) -> None:
        """Takes the present weights' check, and measures points on their line to the start if it is over the budget.

        The `last` weights are also tried further out if they fall short, as no step is left to spend the rest.
        """
        if self.budget is None or not check.kl > self.budget:
            self._offer(check)
            if not (last and self.budget and _LEAST_TO_STRETCH < check.kl / self.budget < _CLOSE_ENOUGH):
                return
        live, power = self._copy(), 2.0  # near the start, KL grows as the distance squared
        try:
            for _ in range(_MOST_TRIES):
                before, factor = check.kl, (_AIM * self.budget / check.kl) ** (1 / power)
                self.shrink(factor)
                check = measure(check.shrink * factor)
                if check.kl <= self.budget:
                    self._offer(check)
                    if not 0 < check.kl < _CLOSE_ENOUGH * self.budget:
                        return
                power = max(0.5, math.log(check.kl / before) / math.log(factor))
            self._offer(check)
        finally:
            self._load(live)

    def adopt(self) -> None:
        self._load(self.weights)

    def _offer(self, check: Checked) -> None:
        if math.isfinite(check.score):
            self.checks.append(check)
            if self.chosen is check:
                self.weights = self._copy()

    def _copy(self) -> dict[str, Tensor]:
        return {name: parameter.detach().to("cpu", copy=True) for name, parameter in self.parameters.items()}

    @torch.no_grad()
    def _load(self, weights: Mapping[str, Tensor]) -> None:
        for name, parameter in self.parameters.items():
            parameter.copy_(weights[name])
