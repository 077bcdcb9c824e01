"""From a run's settings to its reward and its judge."""

import datetime
from typing import Any

from rlhf import data
from rlhf.commands.models import describe
from rlhf.config.fields import as_list
from rlhf.models import Compute
from rlhf.rewards.model import ModelReward
from rlhf.rewards.total import WeightedReward
from rlhf.runs.run import Run


def build_reward(
    settings: Any, role: str, rows: data.Data, compute: Compute, date: datetime.date | None = None
) -> WeightedReward:
    """The settings' "reward" or "judge"."""
    return WeightedReward.load(
        as_list(getattr(settings, role)),
        compute,
        weights=settings.reward_weight if role == "reward" else (),
        labels=as_list(getattr(settings, f"{role}_label")),
        columns={column for prompt in rows.prompts() for column in prompt.columns},
        timeout=settings.reward_timeout,
        date=date,
    )


def load_reward(run: Run[Any], role: str = "reward") -> WeightedReward | None:
    """None if the settings name none."""
    if not as_list(getattr(run.settings, role)):
        return None
    reward = build_reward(run.settings, role, run.data, run.compute, run.date)
    for part in reward.rewards:
        if isinstance(part, ModelReward):
            describe(run, f"scoring with {part.name}", part.reward_model)
    return reward


def report_shortened(run: Run[Any], *rewards: WeightedReward | None) -> None:
    if shortened := sum(run.cluster.gather([each.shortened for each in rewards if each])):
        run.notes["shortened for scoring"] = note = f"{shortened} texts were shortened to fit a reward model's context"
        run.say(note)
