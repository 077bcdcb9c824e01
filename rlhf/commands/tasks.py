"""From a run's settings to the task that its episodes are rolled out in."""

from collections.abc import Callable, Sequence
from typing import Any

from rlhf.commands.rewards import load_reward
from rlhf.config.fields import Function
from rlhf.config.schema import RolloutSettings
from rlhf.data import EncodedPrompt
from rlhf.errors import UserError
from rlhf.generation import Sampler
from rlhf.rewards.importing import import_object
from rlhf.rewards.total import WeightedReward
from rlhf.rollout import Episode, Interaction, Task, require_any_working, rollout
from rlhf.runs.run import Run


def load_task(run: Run[RolloutSettings]) -> Task:
    settings = run.settings
    task = Task(
        load_reward(run),
        settings.max_new_tokens,
        settings.temperature,
        greedy=getattr(settings, "greedy", False),
        stop=tuple(settings.stop),
        interaction=_interaction(run) if settings.interacts else None,
    )
    if task.interaction and settings.NEEDS_REWARD and not task.reward:
        raise UserError(f"{task.interaction.name} gives no reward: add get_reward() to it, or set reward")
    return task


def _interaction(run: Run[RolloutSettings]) -> Interaction:
    def load(spec: Function, role: str) -> Callable[..., Any]:
        return spec if callable(spec) else import_object(spec, role)

    settings = run.settings
    return Interaction(
        [load(each, "tool") for each in settings.tools],
        load(settings.environment_factory, "environment") if settings.environment_factory else None,
        max_turns=settings.max_turns,
        max_episode_tokens=settings.max_episode_tokens,
        timeout=settings.tool_timeout,
        concurrent_calls=settings.concurrent_calls,
        say=run.say,
    )


def columns_read(run: Run[RolloutSettings], task: Task, judge: WeightedReward | None = None) -> set[str]:
    """The data's columns that the user's code is given."""
    reset = task.interaction.columns(run.data.passed_on) if task.interaction else ()
    return {*reset, *(column for each in (task.reward, judge) if each for column in each.columns)}


def roll_out(
    run: Run[RolloutSettings], sampler: Sampler, task: Task, prompts: Sequence[EncodedPrompt], span: range
) -> list[list[Episode]]:
    """A group of episodes for each prompt in `span`, made by all processes together."""
    settings = run.settings

    def work(mine: list[int]) -> list[list[Episode]]:
        seeds = [(settings.seed, span[at]) for at in mine]
        return rollout(sampler, task, [prompts[span[at]] for at in mine], seeds, settings.samples_per_prompt)

    groups = run.cluster.map(work, [1] * len(span))
    if span.start == 0:  # a later round may hold nothing but one bad row
        require_any_working(groups)
    return groups
