"""A language model as the online loop's agent, and prompts with a reward as its source of episodes."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from rlhf.core.masked import finite_mean
from rlhf.data.examples import EncodedPrompt, Transcript
from rlhf.distributed.cluster import Cluster
from rlhf.generation import Sampler
from rlhf.models import Policy, Reference
from rlhf.models.critic import Critic
from rlhf.models.policy import per_action
from rlhf.rewards.total import Score
from rlhf.rollout import Episode, Task, require_any_working, rollout
from rlhf.runtime.stopwatch import Stopwatch
from rlhf.train.experience import Decisions, Draw, Experience
from rlhf.train.order import stream

_OVERLONG_SHARE = 0.2


@dataclass(frozen=True)
class LanguageAgent:
    policy: Policy
    critic: Critic | None
    temperature: float
    cluster: Cluster

    def micro_batches(self, traces: Sequence[Transcript]) -> list[list[int]]:
        return self.policy.backbone.micro_batches([[trace.ids] for trace in traces], self.cluster)

    def evaluate(self, traces: Sequence[Transcript], *, entropies: bool) -> Decisions:
        logprobs, entropy, states = self.policy.read(traces, self.temperature, entropies=entropies)
        return Decisions(logprobs, entropy, self.critic(traces, states) if self.critic else torch.zeros_like(logprobs))

    def values(self, episodes: Sequence[Episode]) -> list[Tensor]:
        """The critic's estimates for fresh episodes, from the states that the sampler kept."""
        if (critic := self.critic) is None:
            return [torch.zeros_like(each.logprobs) for each in episodes]
        states = {each.transcript: each.states for each in episodes}
        return per_action(
            self.policy.backbone,
            [each.transcript for each in episodes],
            lambda batch: critic(batch, torch.cat([states[each] for each in batch])),
        )


@dataclass
class PromptSource:
    """A prompt's episodes are sampled and scored on one process, and then all processes get all of them."""

    agent: LanguageAgent
    sampler: Sampler
    reference: Reference
    task: Task
    prompts: Sequence[EncodedPrompt]
    prompts_per_step: int
    samples_per_prompt: int
    seed: int = 0
    no_stop_penalty: float = 0.0
    overlong_penalty: float = 0.0
    mask_cut_off: bool = False  # an episode that was cut off counts in its group's baseline, and has no loss
    latest: list[list[Episode]] = field(default_factory=list)
    constant: set[str] = field(init=False)  # the metrics' names of the rewards that never told two episodes apart

    def __post_init__(self) -> None:
        names = self.task.reward.names if self.task.reward else []
        self.constant = {"reward", *(f"reward/{name}" for name in names if len(names) > 1)}

    @property
    def horizon(self) -> int:
        return self.task.most_sampled

    def drawn(self, first: int, draws: int = 1) -> list[EncodedPrompt]:
        span = range(first * self.prompts_per_step, (first + draws) * self.prompts_per_step)
        return [self.prompts[index] for index in stream(len(self.prompts), self.seed, span)]

    def collect(self, draw: int) -> Draw[Transcript]:
        prompts, cluster, stopwatch = self.drawn(draw), self.agent.cluster, Stopwatch()
        before = self._troubles
        costs = [len(prompt.ids) + self.samples_per_prompt * self.horizon for prompt in prompts]
        groups = cluster.map(lambda mine: self._play(draw, {at: prompts[at] for at in mine}, stopwatch), costs)
        self.latest = [[episode for episode, _ in group] for group in groups]
        require_any_working(self.latest)
        episodes = [each for group in self.latest for each in group]
        for rivals in self.latest if self.samples_per_prompt > 1 else [episodes]:
            self.constant -= _varying([each.score for each in rivals])
        metrics = {
            "reward": finite_mean([each.score.total for each in episodes]),
            "length": finite_mean([each.tokens for each in episodes]),
            "stopped": finite_mean([each.stopped for each in episodes]),
        }
        metrics = _means([each.score.metrics for each in episodes]) | metrics
        metrics |= _means([each.turns.counts for each in episodes if each.turns])
        for name in episodes[0].score.parts:
            metrics[f"reward/{name}"] = finite_mean([each.score.parts[name] for each in episodes])
        for name, count in self._troubles.items():
            if added := sum(cluster.gather([count - before[name]])):
                metrics[name] = added
        return Draw([experience for group in groups for _, experience in group], metrics | stopwatch.seconds)

    @property
    def _troubles(self) -> dict[str, int]:
        """What scoring has had to shorten or leave out so far in this process, by the names of its metrics."""
        reward = self.task.reward
        return {"shortened_for_reward": reward.shortened, "ungraded": reward.ungraded} if reward else {}

    def _play(
        self, draw: int, prompts: dict[int, EncodedPrompt], stopwatch: Stopwatch
    ) -> list[list[tuple[Episode, Experience[Transcript]]]]:
        seeds = [(self.seed, draw + 1, group) for group in prompts]
        groups = rollout(self.sampler, self.task, [*prompts.values()], seeds, self.samples_per_prompt, stopwatch)
        episodes = [each for group in groups for each in group]
        with stopwatch.timing("score"):
            values = iter(self.agent.values(episodes))
        with stopwatch.timing("reference"):
            references = iter(self.reference.logprobs([each.transcript for each in episodes], self.agent.temperature))

        def experienced(episode: Episode, group: int) -> tuple[Episode, Experience[Transcript]]:
            rewards = episode.rewards(self.penalty(episode))
            row = Experience(episode.transcript, group, episode.logprobs, next(references), next(values), rewards)
            row = replace(row, masked=self.mask_cut_off and not episode.stopped)
            return replace(episode, states=torch.empty(episode.tokens, 0)), row  # states stay on their process

        return [[experienced(each, at) for each in group] for at, group in zip(prompts, groups, strict=True)]

    def penalty(self, episode: Episode) -> float:
        """What training takes from an episode's reward."""
        spans, interaction = episode.transcript.spans, self.task.interaction
        used = max(end - start for start, end in spans) / self.task.max_new_tokens  # of the nearest limit on tokens
        if interaction:
            room = min(interaction.max_episode_tokens, self.agent.policy.backbone.context - spans[0][0])
            used = max(used, (spans[-1][1] - spans[0][0]) / room)
        overlong = max(0.0, 1 - (1 - used) / _OVERLONG_SHARE)
        return self.overlong_penalty * overlong + self.no_stop_penalty * (not episode.stopped)


def _means(rows: Sequence[Mapping[str, float]]) -> dict[str, float]:
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: finite_mean([row.get(name, math.nan) for row in rows]) for name in names}


def _varying(scores: Sequence[Score]) -> set[str]:
    columns = {f"reward/{name}": [score.parts[name] for score in scores] for name in scores[0].parts}
    columns["reward"] = [score.total for score in scores]
    return {name for name, values in columns.items() if len(set(filter(math.isfinite, values))) > 1}
