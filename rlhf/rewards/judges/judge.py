"""From a grader's scores of cases to each completion's reward, alone or by comparison."""

import datetime
import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from rlhf.core.masked import finite_mean
from rlhf.data.examples import Prompt
from rlhf.errors import UserError
from rlhf.models import Compute
from rlhf.rewards.completion import Completion
from rlhf.rewards.judges.endpoint import EndpointGrader
from rlhf.rewards.judges.local import LocalGrader
from rlhf.rewards.judges.quoting import Case
from rlhf.rewards.judges.rubric import PAIR, Rubric, read_rubric

_MOST_OPPONENTS = 4  # of those given for one prompt


@dataclass(frozen=True)
class Judge:
    """A rubric that compares scores a completion by its mean chance of beating its opponents.

    Those are the `opponents` to the same prompt if any are given, and otherwise the others of its group. With
    nothing to compare it with, it gets no score.
    """

    name: str
    rubric: Rubric
    grader: LocalGrader | EndpointGrader
    opponents: Sequence[Completion] | None = None

    @classmethod
    def load(
        cls,
        file: str,
        compute: Compute,
        columns: Collection[str],
        timeout: float,
        date: datetime.date | None,
        cache: Path | None,
    ) -> Self:
        rubric, name = read_rubric(file), Path(file).stem
        if missing := rubric.columns - {*columns}:
            raise UserError(
                f"the rubric {file} holds {{{min(missing)}}}, and the data has no such column "
                f"(it has: {', '.join(sorted(columns)) or 'none'}). To keep the braces as text, double them"
            )
        if rubric.endpoint:
            return cls(name, rubric, EndpointGrader(rubric, name, timeout, cache, compute.say))
        return cls(name, rubric, LocalGrader(rubric, name, compute, date))

    def __call__(self, completions: Sequence[Completion]) -> list[float | None]:
        """It does not apply to a row that lacks a value for one of the rubric's columns."""
        applies = [
            all(each.prompt.columns.get(name) is not None for name in self.rubric.columns) for each in completions
        ]
        taken = [each for each, wanted in zip(completions, applies, strict=True) if wanted]
        scores = iter(self._compared(taken) if self.rubric.compares else self._graded(taken))
        return [next(scores) if wanted else None for wanted in applies]

    def _graded(self, completions: Sequence[Completion]) -> list[float]:
        return self.grader([self._case(each.prompt, completion=each.content) for each in completions])

    def _compared(self, completions: Sequence[Completion]) -> list[float]:
        """Each two texts are shown in both orders, so that a taste for either place cancels. Equal texts tie."""
        cases: dict[str, Case] = {}

        def shown(prompt: Prompt, first: Completion, second: Completion) -> str:
            case = self._case(prompt, **dict(zip(PAIR, (first.content, second.content), strict=True)))
            cases[key := repr(case)] = case
            return key

        matches = [
            [
                None
                if each.content == other.content
                else (shown(each.prompt, each, other), shown(each.prompt, other, each))
                for other in others
            ]
            for each, others in zip(completions, self._opponents_of(completions), strict=True)
        ]
        first_wins = dict(zip(cases, self.grader([*cases.values()]), strict=True))

        def mean_chance(row: list[tuple[str, str] | None]) -> float:
            chances = [0.5 + (first_wins[orders[0]] - first_wins[orders[1]]) / 2 for orders in row if orders]
            if chances and all(map(math.isnan, chances)):  # its ties alone say nothing
                return math.nan
            return finite_mean(chances + [0.5] * row.count(None))

        return [*map(mean_chance, matches)]

    def _opponents_of(self, completions: Sequence[Completion]) -> list[list[Completion]]:
        if self.opponents is not None:
            given = defaultdict(list)
            for each in self.opponents or completions:
                given[repr(self._case(each.prompt))].append(each)
            return [given[repr(self._case(each.prompt))][:_MOST_OPPONENTS] for each in completions]
        groups = defaultdict(list)
        for at, each in enumerate(completions):
            groups[id(each.prompt)].append(at)
        return [[completions[i] for i in groups[id(each.prompt)] if i != at] for at, each in enumerate(completions)]

    def _case(self, prompt: Prompt, **completions: object) -> Case:
        columns = {name: prompt.columns.get(name) for name in sorted(self.rubric.columns)}
        return {**columns, "prompt": prompt.content, **completions}
