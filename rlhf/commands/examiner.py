"""Samples a model on held-out prompts, and measures each reply."""

from collections.abc import Sequence
from dataclasses import dataclass

from rlhf.config.schema import Sampling
from rlhf.data import EncodedPrompt
from rlhf.distributed.cluster import Cluster
from rlhf.evaluation import ScoredCompletion
from rlhf.generation import Sampler
from rlhf.models import Reference
from rlhf.rewards.total import WeightedReward
from rlhf.rollout import Task, rollout


@dataclass(frozen=True)
class Examined:
    """One prompt's samples, and the sum of the reference's log-probabilities of their tokens."""

    samples: list[ScoredCompletion]
    reference_logprob: float


@dataclass(frozen=True)
class Examiner:
    reference: Reference
    reward: WeightedReward
    judge: WeightedReward | None
    sampling: Sampling
    samples_per_prompt: int
    cluster: Cluster

    def __call__(
        self, sampler: Sampler, prompts: Sequence[EncodedPrompt], seeds: Sequence[Sequence[int]]
    ) -> list[Examined]:
        def work(mine: list[int]) -> list[Examined]:
            return self._examine(sampler, [prompts[index] for index in mine], [seeds[index] for index in mine])

        replies = self.samples_per_prompt * self.sampling.max_new_tokens
        return self.cluster.map(work, [len(prompt.ids) + replies for prompt in prompts])

    def _examine(self, sampler: Sampler, prompts: list[EncodedPrompt], seeds: list[Sequence[int]]) -> list[Examined]:
        policy, count, temperature = sampler.policy, self.samples_per_prompt, self.sampling.temperature
        answers = [
            each
            for group in rollout(sampler, Task(None, self.sampling.max_new_tokens, temperature), prompts, seeds, count)
            for each in group
        ]
        completions = [each.completion for each in answers]
        judged = [score.total for score in self.judge(completions)] if self.judge else [None] * len(answers)
        if self.reference.is_same_as(policy):
            contrasts = [[0.0, each.logprobs.sum().item()] for each in answers]
        else:
            rows = self.reference.contrast(policy, [each.transcript for each in answers], temperature)
            contrasts = [row.sum(0).tolist() for row in rows]
        samples = [
            ScoredCompletion(str(each.completion.reply), each.tokens, each.stopped, score.total, judge, kl, score.parts)
            for each, score, judge, (kl, _) in zip(answers, self.reward(completions), judged, contrasts, strict=True)
        ]
        return [
            Examined(samples[start : start + count], sum(logprob for _, logprob in contrasts[start : start + count]))
            for start in range(0, len(samples), count)
        ]
