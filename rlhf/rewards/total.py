"""Several rewards as one."""

import datetime
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from rlhf.core.masked import finite_mean
from rlhf.data.examples import Prompt
from rlhf.errors import UserError
from rlhf.models import Compute, RewardModel
from rlhf.models.loading import short_name
from rlhf.rewards.completion import Completion, Reward
from rlhf.rewards.function import FunctionReward
from rlhf.rewards.importing import import_object, names_code, names_rubric
from rlhf.rewards.judges import Judge
from rlhf.rewards.model import ModelReward


@dataclass(frozen=True)
class Score:
    """`total` is NaN for a completion that cannot be compared with the others. `parts` are a sum's, unweighted."""

    total: float
    parts: dict[str, float]
    extra: dict[str, Any] = field(default_factory=dict)  # its values of the columns that functions logged
    metrics: dict[str, float] = field(default_factory=dict)  # that functions logged for the batch that it was in


class WeightedReward:
    def __init__(self, rewards: Sequence[Reward], weights: Sequence[float] = ()) -> None:
        self.rewards, self.weights = rewards, weights or [1.0] * len(rewards)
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
        cache: Path | None = None,
    ) -> Self:
        """`labels` go, in order, to the classifiers that have several. `columns` are those of the data.

        `cache` is the file in which judges keep their endpoints' scores.
        """
        rewards: list[Reward] = []
        unused = list(labels)
        for spec in specs:
            if isinstance(spec, str) and names_rubric(spec):
                rewards.append(Judge.load(spec, compute, columns, timeout, date, cache))
            elif callable(spec) or names_code(spec):
                rewards.append(FunctionReward(spec if callable(spec) else import_object(spec), columns, timeout))
            else:
                reward_model = RewardModel.load(spec, compute, date=date)
                label = unused.pop(0) if unused and reward_model.model.config.num_labels > 1 else None
                rewards.append(ModelReward(reward_model, short_name(spec), label))
        if unused:
            raise UserError(f"the label {unused[0]} would have no effect: no classifier is left to take it")
        return cls(rewards, weights)

    @property
    def _functions(self) -> list[FunctionReward]:
        return [reward for reward in self.rewards if isinstance(reward, FunctionReward)]

    @property
    def _judges(self) -> list[Judge]:
        return [reward for reward in self.rewards if isinstance(reward, Judge)]

    @property
    def columns(self) -> set[str]:
        """The names of all arguments that its functions are given, and of the columns that its rubrics hold."""
        return set().union(
            *(each.arguments for each in self._functions), *(each.rubric.columns for each in self._judges)
        )

    @property
    def shortened(self) -> int:
        """How many texts a reward model or a judge has had to shorten so far, in this process."""
        models = sum(reward.shortened for reward in self.rewards if isinstance(reward, ModelReward))
        return models + sum(judge.grader.shortened for judge in self._judges)

    @property
    def ungraded(self) -> int:
        """How many cases a judge has given no grade so far, in this process."""
        return sum(judge.grader.ungraded for judge in self._judges)

    @property
    def compares(self) -> bool:
        """Whether a score depends on the other completions of its group. Those of any group then average the same."""
        return any(judge.rubric.compares for judge in self._judges)

    def against(self, opponents: Sequence[Completion]) -> "WeightedReward":
        """The same reward, with these as what a completion is compared with. That puts all groups on one scale.

        With none, a group stands in for them: it gets the scores that it would get if it had been given here.
        """
        rewards = [replace(each, opponents=opponents) if isinstance(each, Judge) else each for each in self.rewards]
        return WeightedReward(rewards, self.weights)

    @property
    def logit_scale(self) -> float | None:
        """For a lone reward model, what turns a difference of totals back into its Bradley-Terry log-odds."""
        match self.rewards, self.weights:
            case [ModelReward() as model], [weight] if weight > 0 and model.reward_model.model.config.num_labels == 1:
                return model.reward_model.calibration.deviation / weight
        return None

    def __call__(self, completions: Sequence[Completion]) -> list[Score]:
        """A reward that gives None for every reply to a prompt is left out of that prompt's sums.

        If it gives None for only some, those get no total: a zero in its place would rank them falsely.
        """
        totals = [0.0] * len(completions)
        groups, scored = [_group(each.prompt) for each in completions], set()
        parts: list[dict[str, float]] = [{} for _ in completions]
        for reward, name, weight in zip(self.rewards, self.names, self.weights, strict=True):
            scores = reward(completions)
            applies = {group for group, score in zip(groups, scores, strict=True) if score is not None}
            scored |= applies
            for row, score in enumerate(scores):
                parts[row][name] = score if score is not None and math.isfinite(score) else math.nan
                if groups[row] in applies:
                    totals[row] += weight * parts[row][name]
        logs = [function.logged for function in self._functions]
        extra = {name: values for logged in logs for name, values in logged.columns.items()}
        metrics = {name: finite_mean(values) for logged in logs for name, values in logged.metrics.items()}
        return [
            Score(
                totals[row] if group in scored else math.nan,
                parts[row] if len(self.rewards) > 1 else {},
                {name: values[row] for name, values in extra.items()},
                metrics,
            )
            for row, group in enumerate(groups)
        ]


def _group(prompt: Prompt) -> tuple[int, int]:
    """Episodes of one row are ranked against each other, even if their first observations differ."""
    return id(prompt.origin or prompt.content), id(prompt.columns)
