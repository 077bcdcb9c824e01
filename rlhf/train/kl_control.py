"""The KL coefficient: fixed, or steered so that the policy settles at a budget."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

# Under Adam's momentum the KL answers the coefficient about ten steps late. Raising it against an overshoot would
# start a swing, so an overshoot is pulled back at once, and only a shortfall gets a proportional answer.
_AIM, _CEILING = 1.1, 1.25  # shares of the budget; an excess can be taken back at the end, and a shortfall cannot
_STRONGEST_PULL = 0.5
_PULLING_SHARE = 0.8  # of the run; later, too little learning is left to make up for a pull that noise set off
_PROPORTIONAL = 2.0
_INTEGRAL, _MOST_INTEGRAL_A_STEP = 7.0, 0.04  # the first is over a whole run
_SMOOTHING = 0.5
_RAMP_SHARE = 0.25
_REACHABLE = 0.6  # of the gain that an ideal policy would get for its KL; between 0.3 and 1 where it was measured


@dataclass(frozen=True)
class KLControl:
    """With a budget, a proportional-integral controller on the coefficient's logarithm. From 0, it finds its start.

    The policy starts at zero KL whatever the coefficient, so the target rises to the budget over the
    first part of the run. Chasing the whole budget at once would wind the coefficient down to nothing.
    """

    coef: float = 0.0
    budget: float | None = None
    steps: int = 1
    ramp: float = 0.0  # the target, as a share of the budget
    error: float = 0.0  # smoothed, as a share of the budget

    def started(self, spread: float) -> Self:
        """With a first coefficient in the units of the scores, whose standard deviation is `spread`.

        For Gaussian scores, the best policy under a coefficient β lies (spread / β)² / 2 nats from the reference.
        """
        if self.budget is None or self.coef or not spread > 0:
            return self
        return replace(self, coef=_REACHABLE * spread / math.sqrt(2 * self.budget))

    def pull(self, kl: float, step: int) -> float:
        """The factor for the policy's change that brings a KL, which grows as its square, down to the ceiling."""
        if self.budget is None or not kl > _CEILING * self.budget or step >= _PULLING_SHARE * self.steps:
            return 1.0
        return max(_STRONGEST_PULL, math.sqrt(_CEILING * self.budget / kl))

    def after(self, kl: float) -> Self:
        """The control for the next step, given the KL in nats a reply that this one measured."""
        if self.budget is None or not self.coef or not math.isfinite(kl):
            return self
        ramp = min(1.0, self.ramp + 1 / (_RAMP_SHARE * self.steps))
        measured = max(-1.0, min(1.0, kl / self.budget - _AIM * ramp))
        error = self.error + _SMOOTHING * (measured - self.error)
        change = _PROPORTIONAL * (min(error, 0) - min(self.error, 0))
        change += min(_MOST_INTEGRAL_A_STEP, _INTEGRAL / self.steps) * error
        return replace(self, coef=self.coef * math.exp(change), ramp=ramp, error=error)

    def state_dict(self) -> dict[str, float]:
        return {"kl_coef": self.coef, "kl_ramp": self.ramp, "kl_error": self.error}

    def with_state(self, state: Mapping[str, float]) -> Self:
        return replace(self, coef=state["kl_coef"], ramp=state["kl_ramp"], error=state["kl_error"])
