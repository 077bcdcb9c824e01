"""Rolls a model out on held-out prompts, and measures each episode against the reference."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from rlhf.data import EncodedPrompt
from rlhf.distributed.cluster import Cluster
from rlhf.generation import Sampler
from rlhf.models import Reference
from rlhf.rewards.total import WeightedReward
from rlhf.rollout import Episode, Task, rollout


@dataclass(frozen=True)
class Evaluated:
    episode: Episode
    judge: float | None
    kl: float  # exact, in nats, summed over the sampled tokens
    reference_logprob: float  # of those tokens


@dataclass(frozen=True)
class Evaluator:
    reference: Reference
    task: Task
    judge: WeightedReward | None
    samples_per_prompt: int
    cluster: Cluster

    def __call__(
        self, sampler: Sampler, prompts: Sequence[EncodedPrompt], seeds: Sequence[Sequence[int]]
    ) -> list[list[Evaluated]]:
        """A group for each prompt, made by all processes together."""

        def work(mine: list[int]) -> list[list[Evaluated]]:
            return self._evaluate(sampler, [prompts[index] for index in mine], [seeds[index] for index in mine])

        new_tokens = self.samples_per_prompt * self.task.max_new_tokens
        return self.cluster.map(work, [len(prompt.ids) + new_tokens for prompt in prompts])

    def _evaluate(
        self, sampler: Sampler, prompts: list[EncodedPrompt], seeds: list[Sequence[int]]
    ) -> list[list[Evaluated]]:
        groups = rollout(sampler, self.task, prompts, seeds, self.samples_per_prompt)
        episodes = [replace(each, states=each.states[:, :0].cpu().clone()) for group in groups for each in group]
        completions = [each.completion for each in episodes]
        judged = [score.total for score in self.judge(completions)] if self.judge else [None] * len(episodes)
        if self.reference.is_same_as(sampler.policy):
            contrasts = [[0.0, each.logprobs.sum().item()] for each in episodes]
        else:
            transcripts = [each.transcript for each in episodes]
            rows = self.reference.contrast(sampler.policy, transcripts, self.task.temperature)
            contrasts = [row.sum(0).tolist() for row in rows]
        evaluated = (Evaluated(each, judge, *two) for each, judge, two in zip(episodes, judged, contrasts, strict=True))
        return [[next(evaluated) for _ in group] for group in groups]
