"""A language model as the online loop's agent, and prompts with a reward as its source of episodes."""

import math
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from rlhf.core.masked import finite_mean
from rlhf.data.examples import EncodedPrompt, Transcript
from rlhf.generation import CompletionOutput, Sampler
from rlhf.models import Policy, Reference
from rlhf.models.critic import Critic
from rlhf.models.policy import per_action
from rlhf.rewards.completion import Completion
from rlhf.rewards.total import Score, WeightedReward
from rlhf.runtime.cluster import Cluster
from rlhf.train.answers import answer
from rlhf.train.episodes import Decisions, Episode, Rollout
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

    def values(self, traces: Sequence[Transcript], replies: Sequence[CompletionOutput]) -> list[Tensor]:
        """The critic's estimates for fresh replies, from the states that the sampler kept."""
        if (critic := self.critic) is None:
            return [torch.zeros_like(reply.logprobs) for reply in replies]
        states = {trace: reply.states for trace, reply in zip(traces, replies, strict=True)}
        return per_action(
            self.policy.backbone, traces, lambda batch: critic(batch, torch.cat([states[t] for t in batch]))
        )


@dataclass(frozen=True)
class Played:
    """An episode, with what the logs want to know about it."""

    episode: Episode[Transcript]
    completion: Completion
    score: Score
    stopped: bool


@dataclass
class PromptSource:
    """A prompt's replies are sampled and scored on one process, and then all processes get all episodes."""

    agent: LanguageAgent
    sampler: Sampler
    reference: Reference
    reward: WeightedReward
    prompts: Sequence[EncodedPrompt]
    prompts_per_step: int
    samples_per_prompt: int
    horizon: int
    seed: int = 0
    no_stop_penalty: float = 0.0
    overlong_penalty: float = 0.0
    latest: list[list[Played]] = field(default_factory=list)
    constant: set[str] = field(init=False)  # the metrics' names of the rewards that never told two replies apart
    _seconds: dict[str, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        names = self.reward.names
        self.constant = {"reward", *(f"reward/{name}" for name in names if len(names) > 1)}

    def drawn(self, first: int, draws: int = 1) -> list[EncodedPrompt]:
        span = range(first * self.prompts_per_step, (first + draws) * self.prompts_per_step)
        return [self.prompts[index] for index in stream(len(self.prompts), self.seed, span)]

    def collect(self, draw: int) -> Rollout[Transcript]:
        prompts, cluster, shortened = self.drawn(draw), self.agent.cluster, self.reward.shortened
        costs = [len(prompt.ids) + self.samples_per_prompt * self.horizon for prompt in prompts]
        self.latest = cluster.map(lambda groups: self._play(draw, {group: prompts[group] for group in groups}), costs)
        played = [each for group in self.latest for each in group]
        for rivals in self.latest if self.samples_per_prompt > 1 else [played]:
            self.constant -= _varying([each.score for each in rivals])
        metrics = {
            "reward": finite_mean([each.score.total for each in played]),
            "length": finite_mean([len(each.completion.ids) for each in played]),
            "stopped": finite_mean([each.stopped for each in played]),
        }
        for name in played[0].score.parts:
            metrics[f"reward/{name}"] = finite_mean([each.score.parts[name] for each in played])
        if shortened := sum(cluster.gather([self.reward.shortened - shortened])):
            metrics["shortened_for_reward"] = shortened
        return Rollout([each.episode for each in played], metrics | self._seconds)

    def _play(self, draw: int, prompts: dict[int, EncodedPrompt]) -> list[list[Played]]:
        agent, count = self.agent, self.samples_per_prompt
        with self._timed("sample"):
            seeds = [(self.seed, draw + 1, group) for group in prompts]
            answers = answer(
                self.sampler,
                [*prompts.values()],
                seeds,
                count,
                max_new_tokens=self.horizon,
                temperature=agent.temperature,
            )
        transcripts = [each.transcript for each in answers]
        with self._timed("score"):
            scores = self.reward([each.completion for each in answers])
            values = agent.values(transcripts, [each.reply for each in answers])
        with self._timed("reference"):
            references = self.reference.logprobs(transcripts, agent.temperature)

        played = defaultdict(list)
        for row, (each, group) in enumerate(zip(answers, np.repeat(list(prompts), count).tolist(), strict=True)):
            rewards = torch.zeros_like(each.reply.logprobs)
            rewards[-1] = scores[row].total - self.penalty(len(each.reply.ids), each.reply.stopped)
            episode = Episode(each.transcript, group, each.reply.logprobs, references[row], values[row], rewards)
            played[group].append(Played(episode, each.completion, scores[row], each.reply.stopped))
        return list(played.values())

    def penalty(self, tokens: int, stopped: bool) -> float:
        overlong = max(0.0, 1 - (1 - tokens / self.horizon) / _OVERLONG_SHARE)
        return self.overlong_penalty * overlong + self.no_stop_penalty * (not stopped)

    @contextmanager
    def _timed(self, phase: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._seconds[f"{phase}_seconds"] = time.perf_counter() - started


def _varying(scores: Sequence[Score]) -> set[str]:
    columns = {f"reward/{name}": [score.parts[name] for score in scores] for name in scores[0].parts}
    columns["reward"] = [score.total for score in scores]
    return {name for name, values in columns.items() if len(set(filter(math.isfinite, values))) > 1}
