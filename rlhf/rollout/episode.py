"""A completion with its reward."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from rlhf.data.examples import Transcript
from rlhf.errors import UserError
from rlhf.rewards.completion import Completion
from rlhf.rewards.total import Score


@dataclass(frozen=True)
class Turns:
    """What happened in an episode with tools or an environment."""

    rewards: tuple[float, ...]  # that the environment gave for each turn; they are part of the episode's score
    tool_calls: int = 0
    tool_errors: int = 0  # of tools, of malformed calls, and of the environment
    tool_timeouts: int = 0
    limit: str | None = None  # the setting at which it was cut off
    error: str | None = None  # the failure that cost it its score, with the traceback

    @property
    def counts(self) -> dict[str, int]:
        calls = {"tool_calls": self.tool_calls, "tool_errors": self.tool_errors, "tool_timeouts": self.tool_timeouts}
        return {"turns": len(self.rewards), **calls}


@dataclass(frozen=True)
class Episode:
    """What the policy did after one prompt. Tensors have a row for each token that it sampled."""

    completion: Completion  # as text, for rewards and logs
    transcript: Transcript  # as ids, for models
    logprobs: Tensor  # on the CPU
    states: Tensor  # the hidden state that each token was sampled from; of width 0 unless the sampler keeps them
    stopped: bool  # or else it was cut off at a limit
    score: Score
    turns: Turns | None = None  # a single reply has none

    @property
    def tokens(self) -> int:
        return len(self.logprobs)

    @property
    def limit(self) -> str | None:
        """The setting at which it was cut off."""
        return self.turns.limit if self.turns else None if self.stopped else "max_new_tokens"

    @property
    def error(self) -> str | None:
        return self.turns.error if self.turns else None

    def rewards(self, penalty: float = 0.0) -> Tensor:
        """[tokens]: each turn's reward at its last token, and the rest of the score less `penalty` at the very last."""
        rewards, by_turn = torch.zeros_like(self.logprobs), self.turns.rewards if self.turns else (0.0,)
        ends = accumulate(end - start for start, end in self.transcript.spans)
        rewards[[end - 1 for end in ends]] = torch.tensor(
            [*by_turn[:-1], self.score.total - penalty - sum(by_turn[:-1])]
        )
        return rewards

    def record(self) -> dict[str, Any]:
        """A line for samples.jsonl or completions.jsonl. A column that has one of our names gets `data/` before it."""
        prompt, parts = self.completion.prompt, {f"reward/{name}": part for name, part in self.score.parts.items()}
        ours = {"prompt": prompt.content, "completion": self.completion.content, "reward": self.score.total, **parts}
        ours |= {"tokens": self.tokens, "stopped": self.stopped}
        if turns := self.turns:
            ours |= turns.counts | ({"limit": turns.limit} if turns.limit else {})
            ours |= {"error": turns.error.partition("\n")[0]} if turns.error else {}
            if isinstance(prompt.content, list):  # every line would repeat the tools' definitions
                ours["prompt"] = [{key: each[key] for key in each if key != "tools"} for each in prompt.content]
        ours |= {
            f"extra/{name}" if name in {*ours, "step", "model"} else name: value
            for name, value in self.score.extra.items()
        }
        taken = {*ours, "step", "model"}
        return ours | {f"data/{name}" if name in taken else name: value for name, value in prompt.columns.items()}


def require_any_working(groups: Sequence[Sequence[Episode]]) -> None:
    """Stops a job whose environment failed in all these episodes. Give it those of all processes."""
    if all(errors := [each.error for group in groups for each in group]):
        raise UserError(f"all {len(errors)} episodes failed: {errors[0]}")
