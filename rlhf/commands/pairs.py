"""`rlhf pairs`: preference data, from a reward's opinion of sampled replies."""

import math
from collections import Counter
from collections.abc import Iterator
from itertools import combinations
from typing import Any, NamedTuple

from rlhf import data
from rlhf.commands.cut_replies import cut_column
from rlhf.commands.stage import Stage
from rlhf.config.schema import PairsSettings
from rlhf.errors import UserError
from rlhf.generation import Sampler
from rlhf.models import Policy
from rlhf.rollout import Episode, Task, rollout
from rlhf.runtime.storage import json_line, write_text
from rlhf.train.order import shuffled


class _Rated(NamedTuple):
    text: str
    reward: float
    cut: bool  # at max_new_tokens
    reasoning: bool  # still, when it ended


def _ends_in_thought(each: Episode, renderer: data.Renderer) -> bool:
    """Stored as text, such a reply would be trained as an answer after a thought that it never closed."""
    if not each.completion.reasoning or "</think>" in each.completion.reply:
        return False
    prompt = each.transcript.ids[: each.transcript.spans[0][0]]
    return not renderer.reply_message(each.completion.ids, prompt)["content"].strip()


class Pairs(Stage[PairsSettings]):
    COMMAND = "pairs"
    OUTPUTS = ("pairs.jsonl",)

    def work(self) -> dict[str, Any]:
        settings, count = self.settings, self.settings.samples_per_prompt
        reward = self.load_reward()
        policy = Policy.load(settings.model, self.compute, **self.text_options(settings.model))
        self.describe(settings.model, policy)
        prompts = self.prompts(policy, settings.max_new_tokens)
        prompts = [prompts[at] for at in sorted(shuffled(len(prompts), settings.seed, 0)[: settings.max_prompts])]
        sampler = Sampler(policy)
        self.begin()

        def label(mine: list[int]) -> list[list[_Rated]]:
            task, seeds = (
                Task(reward, settings.max_new_tokens, settings.temperature),
                [(settings.seed, at) for at in mine],
            )
            answers = [
                each for group in rollout(sampler, task, [prompts[at] for at in mine], seeds, count) for each in group
            ]
            rated = [
                _Rated(
                    str(each.completion.reply),
                    each.score.total,
                    not each.stopped,
                    _ends_in_thought(each, policy.renderer),
                )
                for each in answers
            ]
            return [rated[start : start + count] for start in range(0, len(rated), count)]

        left_out: Counter[str] = Counter()
        groups = [*zip(prompts, self.scoring_rounds(reward, len(prompts), label), strict=True)]
        rows = [row for prompt, rated in groups for row in self._rows(prompt.prompt, rated, left_out)]
        line = ", ".join([f"{len(rows)} pairs", *(f"{number} left out ({why})" for why, number in left_out.items())])
        if not rows:
            advice = ". Raise max_new_tokens." if "cut while reasoning" in left_out else ""
            raise UserError(f"the reward preferred no reply to another: {line}{advice}")
        self.write(lambda: write_text(self.staging / self.OUTPUTS[0], "".join(map(json_line, rows))))
        self.terminal.say(f"pairs: {line}")
        if cut := sum(each.cut for _, rated in groups for each in rated):
            self.say(f"{cut} of {count * len(groups)} replies were cut at max_new_tokens, and are marked so")
        return {"pairs": len(rows), "replies_cut": cut, "left_out": dict(left_out)}

    def _rows(self, prompt: data.Prompt, rated: list[_Rated], left_out: Counter[str]) -> Iterator[dict[str, Any]]:
        def side(reply: str) -> data.Content:
            return reply if isinstance(prompt.content, str) else [{"role": "assistant", "content": reply}]

        for pair in combinations(rated, 2):
            (rejected, low, low_cut, _), (chosen, high, high_cut, _) = sorted(pair, key=lambda each: each.reward)
            if any(each.reasoning for each in pair):
                left_out["cut while reasoning"] += 1
            elif math.isnan(high - low):
                left_out["no reward"] += 1
            elif not (chosen.strip() and rejected.strip()):
                left_out["empty reply"] += 1
            elif high - low <= self.settings.min_gap or chosen == rejected:
                left_out["too close"] += 1
            else:
                sides = {"chosen": side(chosen), "rejected": side(rejected)}
                cuts = {cut_column("chosen"): high_cut, cut_column("rejected"): low_cut}
                yield {"prompt": prompt.content, **sides, "chosen_reward": high, "rejected_reward": low, **cuts}
