"""Rolls a model out on held-out prompts, and measures each episode against the reference."""

import math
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
        self, sampler: Sampler, prompts: Sequence[EncodedPrompt], span: range, seed: int, *model: int
    ) -> list[list[Evaluated]]:
        """A group for each prompt in `span`, made by all processes together.

        Each `model` number has random numbers of its own for its tokens, and all meet the same environments.
        """

        def work(mine: list[int]) -> list[list[Evaluated]]:
            places = [span[at] for at in mine]
            seeds, shared = ([(seed, 0, *numbers, at) for at in places] for numbers in (model, [0] * len(model)))
            taken = [prompts[at] for at in places]
            groups = rollout(sampler, self.task, taken, seeds, self.samples_per_prompt, environment_seeds=shared)
            return self._measure(sampler, groups)

        new_tokens = self.samples_per_prompt * self.task.max_new_tokens
        return self.cluster.map(work, [len(prompts[at].ids) + new_tokens for at in span])

    def _measure(self, sampler: Sampler, groups: list[list[Episode]]) -> list[list[Evaluated]]:
        episodes = [replace(each, states=each.states[:, :0].cpu().clone()) for group in groups for each in group]
        judged: Sequence[float | None] = [None] * len(episodes)
        if self.judge:  # an episode that failed has nothing of the model's to judge
            working = [each.completion for each in episodes if not each.error]
            scores = iter(self.judge(working) if working else ())
            judged = [math.nan if each.error else next(scores).total for each in episodes]
        if self.reference.is_same_as(sampler.policy):
            contrasts = [[0.0, each.logprobs.sum().item()] for each in episodes]
        else:
            transcripts = [each.transcript for each in episodes]
            rows = self.reference.contrast(sampler.policy, transcripts, self.task.temperature)
            contrasts = [row.sum(0).tolist() for row in rows]
        evaluated = (Evaluated(each, judge, *two) for each, judge, two in zip(episodes, judged, contrasts, strict=True))
        return [[next(evaluated) for _ in group] for group in groups]
