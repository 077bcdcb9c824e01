"""What a rollout is to do."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from rlhf.errors import UserError
from rlhf.rewards.completion import Completion
from rlhf.rewards.total import Score, WeightedReward
from rlhf.rollout.interaction import Interaction


@dataclass
class EnvironmentReward:
    name: str

    def __call__(self, completions: Sequence[Completion]) -> list[float | None]:
        return [each.environment_reward for each in completions]


@dataclass(frozen=True)
class Task:
    """How episodes are sampled and scored. With no `reward`, scores are NaN."""

    given_reward: WeightedReward | None
    max_new_tokens: int  # in each turn
    temperature: float = 1.0
    greedy: bool = False  # take the likeliest token; log-probs are then at temperature 1
    stop: tuple[str, ...] = ()  # a turn also ends with the token that completes one of these strings
    interaction: Interaction | None = None  # with none, an episode is a single reply

    def __post_init__(self) -> None:
        if "" in self.stop:
            raise UserError("a stop string cannot be empty")

    @cached_property
    def reward(self) -> WeightedReward | None:
        """`given_reward`, plus the environment's own if it has one."""
        if not (self.interaction and self.interaction.has_reward):
            return self.given_reward
        rewards, weights = (self.given_reward.rewards, self.given_reward.weights) if self.given_reward else ((), ())
        return WeightedReward([*rewards, EnvironmentReward(self.interaction.name)], [*weights, 1.0])

    def scores(self, completions: Sequence[Completion]) -> list[Score]:
        return self.reward(completions) if self.reward and completions else [self.no_score] * len(completions)

    @property
    def no_score(self) -> Score:
        names = self.reward.names if self.reward else []
        return Score(math.nan, dict.fromkeys(names, math.nan) if len(names) > 1 else {})

    @property
    def most_sampled(self) -> int:
        """The most tokens that the policy can sample in one episode."""
        if self.interaction is None:
            return self.max_new_tokens
        return min(self.max_new_tokens * self.interaction.max_turns, self.interaction.max_episode_tokens)
