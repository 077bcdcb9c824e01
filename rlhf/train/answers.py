"""Replies to prompts, for training, evaluation and labelling alike."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rlhf.data.examples import EncodedPrompt, Transcript
from rlhf.generation import CompletionOutput, Sampler
from rlhf.rewards.completion import Completion


@dataclass(frozen=True)
class Answer:
    """A sampled reply, as ids for the models and as text for the rewards."""

    reply: CompletionOutput
    transcript: Transcript
    completion: Completion


def answer(
    sampler: Sampler, prompts: Sequence[EncodedPrompt], seeds: Sequence[Sequence[int]], samples: int, **sampling: Any
) -> list[Answer]:
    """`samples` replies to each prompt in turn, drawn with that prompt's seed."""
    rows = [prompt for prompt in prompts for _ in range(samples)]
    row_seeds = [(*seed, sample) for seed in seeds for sample in range(samples)]
    replies = sampler.sample([row.ids for row in rows], row_seeds, **sampling)
    codec, answers = sampler.policy.codec, []
    for row, reply in zip(rows, replies, strict=True):
        reasoning = codec.reply_message(reply.ids, row.ids).get("reasoning_content", "")
        completion = Completion(row.prompt, codec.reply_text(reply.ids), reply.ids, reasoning)
        answers.append(Answer(reply, Transcript.of(row.ids, reply.ids), completion))
    return answers
