"""From a run's settings to its reward and its judge."""

import datetime
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from rlhf import data
from rlhf.commands.evaluator import Evaluated, Evaluator
from rlhf.commands.models import describe
from rlhf.config.fields import as_list
from rlhf.config.schema import EvalSettings, ScoreSettings
from rlhf.errors import UserError
from rlhf.models import Compute
from rlhf.rewards.function import FunctionReward
from rlhf.rewards.model import ModelReward
from rlhf.rewards.total import WeightedReward
from rlhf.runs.run import Run

_CACHE = ".rlhf-judge-cache.jsonl"


def build_reward(
    settings: Any, role: str, rows: data.Data, compute: Compute, date: datetime.date | None = None
) -> WeightedReward:
    """The settings' "reward" or "judge"."""
    reward = WeightedReward.load(
        as_list(getattr(settings, role)),
        compute,
        weights=settings.reward_weight if role == "reward" else (),
        labels=as_list(getattr(settings, f"{role}_label")),
        columns={column for prompt in rows.prompts() for column in prompt.columns},
        timeout=settings.reward_timeout,
        date=date,
        cache=Path(settings.out).expanduser().absolute() / _CACHE,
    )
    if reward.compares and (problem := _why_no_comparing(settings, role, rows)):
        raise UserError(f"the rubric in {role} compares completions of one prompt, {problem}")
    for part in reward.rewards if role == "judge" else ():
        if isinstance(part, FunctionReward) and part.needs_environments:
            raise UserError(f"the judge {part.name} takes environments, which are closed before it runs")
    return reward


def _why_no_comparing(settings: Any, role: str, rows: data.Data) -> str | None:
    if isinstance(settings, ScoreSettings):
        return None if rows.kind == "preferences" else "so it can score only a file of preferences"
    if isinstance(settings, EvalSettings) or role == "judge":
        return None
    return "so samples_per_prompt must be 2 or more" if settings.samples_per_prompt < 2 else None


def load_reward(run: Run[Any], role: str = "reward") -> WeightedReward | None:
    """None if the settings name none."""
    if not as_list(getattr(run.settings, role)):
        return None
    reward = build_reward(run.settings, role, run.data, run.compute, run.date)
    for part in reward.rewards:
        if isinstance(part, ModelReward):
            describe(run, f"scoring with {part.name}", part.reward_model)
    return reward


def compared_with(evaluator: Evaluator, groups: Sequence[Sequence[Evaluated]]) -> Evaluator:
    """Its rubrics that compare do so with these episodes. With none, it is measuring the opponents themselves."""
    opponents = [each.episode.completion for group in groups for each in group]
    reward, judge = (each and each.against(opponents) for each in (evaluator.task.given_reward, evaluator.judge))
    return replace(evaluator, task=replace(evaluator.task, given_reward=reward), judge=judge)


def report_shortened(run: Run[Any], *rewards: WeightedReward | None) -> None:
    if shortened := sum(run.cluster.gather([each.shortened for each in rewards if each])):
        run.notes["shortened for scoring"] = note = f"{shortened} texts were shortened to fit a scoring model's context"
        run.say(note)
    if ungraded := sum(run.cluster.gather([each.ungraded for each in rewards if each])):
        run.notes["ungraded"] = note = f"a judge gave no grade in {ungraded} cases, which are left out"
        run.say(note)
