"""From a run's settings to the task that its episodes are rolled out in."""

from collections.abc import Sequence

from rlhf.commands.rewards import load_reward
from rlhf.config.schema import RolloutSettings
from rlhf.data import EncodedPrompt
from rlhf.generation import Sampler
from rlhf.rewards.total import WeightedReward
from rlhf.rollout import Episode, Task, rollout
from rlhf.runs.run import Run


def load_task(run: Run[RolloutSettings]) -> Task:
    settings = run.settings
    return Task(
        load_reward(run),
        settings.max_new_tokens,
        settings.temperature,
        greedy=getattr(settings, "greedy", False),
        stop=tuple(settings.stop),
    )


def columns_read(task: Task, judge: WeightedReward | None = None) -> set[str]:
    """The data's columns that the user's code is given."""
    return {column for each in (task.reward, judge) if each for column in each.columns}


def roll_out(
    run: Run[RolloutSettings], sampler: Sampler, task: Task, prompts: Sequence[EncodedPrompt], span: range
) -> list[list[Episode]]:
    """A group of episodes for each prompt in `span`, made by all processes together."""
    settings = run.settings

    def work(mine: list[int]) -> list[list[Episode]]:
        seeds = [(settings.seed, span[at]) for at in mine]
        return rollout(sampler, task, [prompts[span[at]] for at in mine], seeds, settings.samples_per_prompt)

    return run.cluster.map(work, [1] * len(span))
