"""Replies to prompts, for training, evaluation and labelling alike."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rlhf.data.examples import EncodedPrompt, Transcript
from rlhf.engine import Policy, Reply
from rlhf.engine.policy import transcript_of
from rlhf.rewards.completion import Completion


@dataclass(frozen=True)
class Answer:
    """A sampled reply, as ids for the models and as text for the rewards."""

    reply: Reply
    transcript: Transcript
    completion: Completion


def answer(
    policy: Policy, prompts: Sequence[EncodedPrompt], seeds: Sequence[Sequence[int]], samples: int, **sampling: Any
) -> list[Answer]:
    """`samples` replies to each prompt in turn, drawn with that prompt's seed."""
    rows = [prompt for prompt in prompts for _ in range(samples)]
    row_seeds = [(*seed, sample) for seed in seeds for sample in range(samples)]
    replies = policy.sample([row.ids for row in rows], row_seeds, **sampling)
    return [
        Answer(
            reply, transcript_of(row.ids, reply), Completion(row.prompt, policy.codec.reply_text(reply.ids), reply.ids)
        )
        for row, reply in zip(rows, replies, strict=True)
    ]
