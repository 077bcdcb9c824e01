"""Samples a model on held-out prompts, and measures each reply."""

from collections.abc import Sequence
from dataclasses import dataclass

from rlhf.config.schema import Sampling
from rlhf.data import EncodedPrompt
from rlhf.evaluation import Sample
from rlhf.generation import Sampler
from rlhf.models import Reference
from rlhf.rewards.total import WeightedReward
from rlhf.runtime.cluster import Cluster
from rlhf.train.answers import answer


@dataclass(frozen=True)
class Examined:
    """One prompt's samples, and the sum of the reference's log-probabilities of their tokens."""

    samples: list[Sample]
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
        answers = answer(
            sampler, prompts, seeds, count, max_new_tokens=self.sampling.max_new_tokens, temperature=temperature
        )
        completions = [each.completion for each in answers]
        judged = [score.total for score in self.judge(completions)] if self.judge else [None] * len(answers)
        if self.reference.is_same_as(policy):
            contrasts = [[0.0, each.reply.logprobs.sum().item()] for each in answers]
        else:
            rows = self.reference.contrast(policy, [each.transcript for each in answers], temperature)
            contrasts = [row.sum(0).tolist() for row in rows]
        samples = [
            Sample(
                str(each.completion.reply), len(each.reply.ids), each.reply.stopped, score.total, judge, kl, score.parts
            )
            for each, score, judge, (kl, _) in zip(answers, self.reward(completions), judged, contrasts, strict=True)
        ]
        return [
            Examined(samples[start : start + count], sum(logprob for _, logprob in contrasts[start : start + count]))
            for start in range(0, len(samples), count)
        ]
