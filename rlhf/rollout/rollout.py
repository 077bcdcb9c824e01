"""The one rollout: sample, then score."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from rlhf.data.examples import EncodedPrompt, Transcript
from rlhf.errors import UserError
from rlhf.generation import Sampler
from rlhf.rewards.completion import Completion
from rlhf.rewards.total import Score, WeightedReward
from rlhf.rollout.episode import Episode
from rlhf.runtime.stopwatch import Stopwatch


@dataclass(frozen=True)
class Task:
    """How episodes are sampled and scored. With no reward, their scores are NaN."""

    reward: WeightedReward | None
    max_new_tokens: int
    temperature: float = 1.0
    greedy: bool = False  # take the likeliest token; log-probs are then at temperature 1
    stop: tuple[str, ...] = ()  # a completion also ends with the token that completes one of these strings

    def __post_init__(self) -> None:
        if "" in self.stop:
            raise UserError("a stop string cannot be empty")


def rollout(
    sampler: Sampler,
    task: Task,
    prompts: Sequence[EncodedPrompt],
    seeds: Sequence[Sequence[int]],
    samples: int,
    stopwatch: Stopwatch | None = None,
) -> list[list[Episode]]:
    """A group of `samples` episodes for each prompt, drawn with that prompt's seed."""
    renderer, stopwatch = sampler.policy.renderer, stopwatch or Stopwatch()
    rows = [prompt for prompt in prompts for _ in range(samples)]
    row_seeds = [(*seed, sample) for seed in seeds for sample in range(samples)]
    with stopwatch.timing("sample"):
        outputs = sampler.sample(
            [row.ids for row in rows],
            row_seeds,
            max_new_tokens=task.max_new_tokens,
            temperature=task.temperature,
            greedy=task.greedy,
            stop=task.stop,
        )
        completions = []
        for row, output in zip(rows, outputs, strict=True):
            reasoning = renderer.reply_message(output.ids, row.ids).get("reasoning_content", "")
            completions.append(Completion(row.prompt, renderer.reply_text(output.ids), output.ids, reasoning))
    with stopwatch.timing("score"):
        scores = task.reward(completions) if task.reward else [Score(math.nan, {})] * len(rows)
    episodes = [
        Episode(completion, Transcript.of(row.ids, output.ids), output.logprobs, output.states, output.stopped, score)
        for row, output, completion, score in zip(rows, outputs, completions, scores, strict=True)
    ]
    return [episodes[start : start + samples] for start in range(0, len(episodes), samples)]
