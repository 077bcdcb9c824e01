"""A completion with its reward."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from rlhf.data.examples import Transcript
from rlhf.rewards.completion import Completion
from rlhf.rewards.total import Score


@dataclass(frozen=True)
class Episode:
    """What the policy did after one prompt. Tensors have a row for each token that it sampled."""

    completion: Completion  # as text, for rewards and logs
    transcript: Transcript  # as ids, for models
    logprobs: Tensor  # on the CPU
    states: Tensor  # the hidden state that each token was sampled from; of width 0 unless the sampler keeps them
    stopped: bool  # or else it was cut off at a limit
    score: Score

    @property
    def tokens(self) -> int:
        return len(self.logprobs)

    def record(self) -> dict[str, Any]:
        """A line for samples.jsonl or completions.jsonl. A column that has one of our names gets `data/` before it."""
        prompt, parts = self.completion.prompt, {f"reward/{name}": part for name, part in self.score.parts.items()}
        ours = {"prompt": prompt.content, "completion": self.completion.reply, "reward": self.score.total, **parts}
        ours |= {"tokens": self.tokens, "stopped": self.stopped}
        taken = {*ours, "step", "model"}
        return ours | {f"data/{name}" if name in taken else name: value for name, value in prompt.columns.items()}
