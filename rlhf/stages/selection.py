"""Which of a run's weights are exported: the best on held-out prompts, within the KL budget."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class Checked:
    """A step's held-out score (the judge's, or else the reward's), its standard error, and the exact KL."""

    step: int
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
    """Keeps a copy of the chosen weights. A new check either becomes the choice or leaves it as it was."""

    parameters: Sequence[nn.Parameter]
    budget: float | None
    checks: list[Checked] = field(default_factory=list)
    weights: list[Tensor] = field(default_factory=list)

    @property
    def chosen(self) -> Checked:
        return choose(self.checks, self.budget)

    def offer(self, check: Checked) -> None:
        self.checks.append(check)
        if self.chosen is check:
            self.weights = [parameter.detach().to("cpu", copy=True) for parameter in self.parameters]

    @torch.no_grad()
    def adopt(self) -> None:
        for parameter, weight in zip(self.parameters, self.weights, strict=True):
            parameter.copy_(weight)
