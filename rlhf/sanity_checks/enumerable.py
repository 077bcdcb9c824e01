"""A transformer so small that every reply can be listed, which makes its best policy computable.

The policy that maximises reward − β KL is proportional to reference × exp(reward / β).
"""

import math
from itertools import product

import torch
from torch import Tensor

from rlhf.data import EncodedPrompt, Ids, Prompt
from rlhf.sanity_checks.tiny import TinyModel

WORDS = ("<stop>", "a", "b", "c")
HORIZON = 3
KL_COEF = 0.5
# A rotary model cannot count in "a a a", so each prompt opens with a token that no history holds again.
PROMPTS = [EncodedPrompt(Prompt("a"), (0, 1)), EncodedPrompt(Prompt("b c"), (0, 2, 3))]
REPLIES: list[Ids] = [
    *((*words, 0) for length in range(HORIZON) for words in product((1, 2, 3), repeat=length)),
    *product((1, 2, 3), repeat=HORIZON),
]


def votes(prompt: Ids, reply: Ids) -> int:
    """exp(reward). It depends on the prompt, and on early and late tokens together.

    Whole numbers, so that a finite set of pairs can have exactly the Bradley-Terry frequencies.
    """
    return 1 + (reply[0] == prompt[-1]) + 2 * (len(reply) == HORIZON and reply[-1] == reply[0])


def reward(prompts: list[str], completion_ids: list[list[int]]) -> list[float]:
    ids = {each.prompt.content: each.ids for each in PROMPTS}
    return [math.log(votes(ids[prompt], tuple(reply))) for prompt, reply in zip(prompts, completion_ids, strict=True)]


class EnumerableTask(TinyModel):
    """Its exact answers come from transformers."""

    def __init__(self, seed: int) -> None:
        super().__init__(WORDS, seed)
        self.rewards = torch.tensor([[votes(prompt.ids, reply) for reply in REPLIES] for prompt in PROMPTS]).log()
        with torch.no_grad():
            self.reference_logprobs = self.logprobs()

    def logprobs(self) -> Tensor:
        """[prompts, replies]: the policy's log-probability of every reply."""
        model, rows = self.stock_model(), []
        replies = torch.tensor([reply + (0,) * (HORIZON - len(reply)) for reply in REPLIES])
        counted = torch.arange(HORIZON) < torch.tensor([len(reply) for reply in REPLIES])[:, None]
        for prompt in PROMPTS:
            logits = model(torch.cat([torch.tensor(prompt.ids).expand(len(replies), -1), replies], 1)).logits
            tokens = logits[:, -HORIZON - 1 : -1].log_softmax(-1).gather(2, replies[..., None])[..., 0]
            rows.append((tokens * counted).sum(1))
        return torch.stack(rows)

    @torch.no_grad()
    def distance_to_optimum(self) -> float:
        """KL(policy ‖ best policy) in nats, for the prompt where it is largest."""
        best, ours = (self.reference_logprobs + self.rewards / KL_COEF).log_softmax(1), self.logprobs()
        return float((ours.exp() * (ours - best)).sum(1).max())
