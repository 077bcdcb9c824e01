"""Several rewards as one."""

import datetime
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, Self

from rlhf.errors import UserError
from rlhf.models import Compute, RewardModel
from rlhf.models.loading import short_name
from rlhf.rewards.completion import Completion, Reward
from rlhf.rewards.function import FunctionReward
from rlhf.rewards.importing import import_object, names_function
from rlhf.rewards.model import ModelReward


@dataclass(frozen=True)
class Score:
    """`total` is NaN for a completion that cannot be compared with the others. `parts` are a sum's, unweighted."""

    total: float
    parts: dict[str, float]


class WeightedReward:
    def __init__(self, rewards: Sequence[Reward], weights: Sequence[float] = ()) -> None:
        self.rewards, self._weights = rewards, weights or [1.0] * len(rewards)
        names = [reward.name for reward in rewards]
        self.names = [name if names.count(name) == 1 else f"{name}_{at + 1}" for at, name in enumerate(names)]

    @classmethod
    def load(
        cls,
        specs: Sequence[str | Callable[..., Any]],
        compute: Compute,
        *,
        weights: Sequence[float] = (),
        labels: Sequence[str] = (),
        columns: Collection[str] = (),
        timeout: float = math.inf,
        date: datetime.date | None = None,
    ) -> Self:
        """`labels` go, in order, to the classifiers that have several. `columns` are those of the data."""
        rewards: list[Reward] = []
        unused = list(labels)
        for spec in specs:
            if callable(spec) or names_function(spec):
                rewards.append(FunctionReward(spec if callable(spec) else import_object(spec), columns, timeout))
            else:
                reward_model = RewardModel.load(spec, compute, date=date)
                label = unused.pop(0) if unused and reward_model.model.config.num_labels > 1 else None
                rewards.append(ModelReward(reward_model, short_name(spec), label))
        if unused:
            raise UserError(f"the label {unused[0]} would have no effect: no classifier is left to take it")
        return cls(rewards, weights)

    @property
    def columns(self) -> set[str]:
        """The names of all arguments that its functions are given."""
        return {name for reward in self.rewards if isinstance(reward, FunctionReward) for name in reward.arguments}

    @property
    def shortened(self) -> int:
        """How many texts a reward model has had to shorten so far, in this process."""
        return sum(reward.shortened for reward in self.rewards if isinstance(reward, ModelReward))

    @property
    def logit_scale(self) -> float | None:
        """For a lone reward model, what turns a difference of totals back into its Bradley-Terry log-odds."""
        match self.rewards, self._weights:
            case [ModelReward() as model], [weight] if weight > 0 and model.reward_model.model.config.num_labels == 1:
                return model.reward_model.calibration.deviation / weight
        return None

    def __call__(self, completions: Sequence[Completion]) -> list[Score]:
        """A reward that gives None for every reply to a prompt is left out of that prompt's sums.

        If it gives None for only some, those get no total: a zero in its place would rank them falsely.
        """
        totals = [0.0] * len(completions)
        scored: set[int] = set()
        parts: list[dict[str, float]] = [{} for _ in completions]
        for reward, name, weight in zip(self.rewards, self.names, self._weights, strict=True):
            scores = reward(completions)
            applies = {id(each.prompt) for each, score in zip(completions, scores, strict=True) if score is not None}
            scored |= applies
            for row, score in enumerate(scores):
                parts[row][name] = score if score is not None and math.isfinite(score) else math.nan
                if id(completions[row].prompt) in applies:
                    totals[row] += weight * parts[row][name]
        rows = zip(completions, totals, parts, strict=True)
        several = len(self.rewards) > 1
        return [
            Score(total if id(each.prompt) in scored else math.nan, part if several else {})
            for each, total, part in rows
        ]
