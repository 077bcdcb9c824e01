"""The KL coefficient: fixed, or steered so that the policy settles at a budget."""

import math
from dataclasses import dataclass, replace
from typing import Self


@dataclass(frozen=True)
class KLControl:
    """With a budget, a proportional-integral controller on the coefficient's logarithm.

    The policy starts at zero KL whatever the coefficient, so the target rises to the budget over the
    first part of the run. Chasing the whole budget at once would wind the coefficient down to nothing.
    """

    coef: float = 0.0
    budget: float | None = None
    steps: int = 1
    error: float = 0.0  # smoothed, as a share of the budget

    def after(self, step: int, kl: float) -> Self:
        """The control for the next step, given the KL in nats a reply that `step` measured."""
        if self.budget is None or not math.isfinite(kl):
            return self
        target = self.budget * min(1.0, (step + 1) / (_RAMP_SHARE * self.steps))
        measured = max(-1.0, min(1.0, (kl - target) / self.budget))
        error = self.error + _SMOOTHING * (measured - self.error)
        change = _PROPORTIONAL * (error - self.error) + min(0.3, _INTEGRAL / self.steps) * error
        return replace(self, coef=self.coef * math.exp(change), error=error)


_RAMP_SHARE = 0.25
_SMOOTHING = 0.3
_PROPORTIONAL = 1.5
_INTEGRAL = 20.0  # over a whole run
