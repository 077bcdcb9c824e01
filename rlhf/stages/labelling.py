"""`rlhf pairs` and `rlhf score`: a reward's opinion of sampled replies, or of those in a file."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import combinations
from typing import Any, TypeVar

from rlhf import data
from rlhf.config.schema import PairsSettings, ScoreSettings
from rlhf.data.dataset import to_record
from rlhf.data.turns import text_of
from rlhf.engine import Policy
from rlhf.errors import UserError
from rlhf.evaluation import assess_reward_model
from rlhf.rewards.completion import Completion
from rlhf.rewards.total import Score, WeightedReward
from rlhf.runtime.storage import json_line, write_text
from rlhf.stages.stage import Stage
from rlhf.stages.supervised import scored_pairs
from rlhf.train.language import answer, finite_mean
from rlhf.train.order import shuffled

T = TypeVar("T")


def _in_rounds(stage: Stage[Any], reward: WeightedReward, count: int, work: Callable[[list[int]], list[T]]) -> list[T]:
    """Spreads `work` on `count` prompts over the processes, and reports what the reward had to shorten."""

    def spread(span: range) -> list[T]:
        return stage.cluster.map(lambda mine: work([span[index] for index in mine]), [1] * len(span))

    results = stage.in_rounds(stage.COMMAND, count, spread)
    if shortened := sum(stage.cluster.gather([reward.shortened])):
        stage.terminal.say(f"{stage.COMMAND}: {shortened} texts were shortened to fit a reward model's context")
    return results


class Pairs(Stage[PairsSettings]):
    COMMAND = "pairs"
    PRODUCT = "pairs.jsonl"

    def work(self) -> dict[str, Any]:
        settings, count = self.settings, self.settings.samples_per_prompt
        reward = self.load_reward(settings)
        policy = Policy.load(settings.model, self.compute, format=settings.format)
        self.describe(settings.model, policy)
        prompts = self.prompts(policy, settings.max_new_tokens)
        prompts = [prompts[at] for at in sorted(shuffled(len(prompts), settings.seed, 0)[: settings.max_prompts])]
        self.begin()

        def label(mine: list[int]) -> list[list[tuple[Any, float]]]:
            sampling = {"max_new_tokens": settings.max_new_tokens, "temperature": settings.temperature}
            answers = answer(
                policy, [prompts[at] for at in mine], [(settings.seed, at) for at in mine], count, **sampling
            )
            scores = reward([each.completion for each in answers])
            rated = [(each.completion.reply, score.total) for each, score in zip(answers, scores, strict=True)]
            return [rated[start : start + count] for start in range(0, len(rated), count)]

        left_out: Counter[str] = Counter()
        groups = zip(prompts, _in_rounds(self, reward, len(prompts), label), strict=True)
        rows = [row for prompt, rated in groups for row in self._rows(prompt.prompt, rated, left_out)]
        line = ", ".join([f"{len(rows)} pairs", *(f"{number} left out ({why})" for why, number in left_out.items())])
        if not rows:
            raise UserError(f"the reward preferred no reply to another: {line}")
        self.write(lambda: write_text(self.out / self.PRODUCT, "".join(map(json_line, rows))))
        self.terminal.say(f"pairs: {line}")
        return {"pairs": len(rows), "left_out": dict(left_out)}

    def _rows(
        self, prompt: data.Prompt, rated: list[tuple[str, float]], left_out: Counter[str]
    ) -> Iterator[dict[str, Any]]:
        def side(reply: str) -> data.Content:
            return reply if isinstance(prompt.content, str) else [{"role": "assistant", "content": reply}]

        for pair in combinations(rated, 2):
            (rejected, low), (chosen, high) = sorted(pair, key=lambda each: each[1])
            if math.isnan(high - low):
                left_out["no reward"] += 1
            elif not (chosen.strip() and rejected.strip()):
                left_out["empty reply"] += 1
            elif high - low <= self.settings.min_gap or chosen == rejected:
                left_out["too close"] += 1
            else:
                sides = {"chosen": side(chosen), "rejected": side(rejected)}
                yield {"prompt": prompt.content, **sides, "chosen_reward": high, "rejected_reward": low}


class Scoring(Stage[ScoreSettings]):
    COMMAND = "score"
    PRODUCT = "scores.jsonl"

    def work(self) -> dict[str, Any]:
        examples = self.data.examples
        preferences = self.data.kind == "preferences"
        groups: Sequence[tuple[data.Prompt, Sequence[data.Content]]] = (
            [(each.prompt, each.answers) for each in self.data.comparisons()]
            if preferences
            else [(each.prompt, [each.reply]) for each in self.data.demonstrations()]
        )
        self.kept(data.Encoded(list(examples), {}, 0), "pairs" if preferences else "rows")
        reward = self.load_reward(self.settings)
        self.begin()

        def rate(mine: list[int]) -> list[list[Score]]:
            scores = iter(reward([Completion(groups[at][0], reply) for at in mine for reply in groups[at][1]]))
            return [[next(scores) for _ in groups[at][1]] for at in mine]

        scores = _in_rounds(self, reward, len(groups), rate)
        rows = self._pair_rows(scores) if preferences else self._reply_rows(scores)
        self.write(lambda: write_text(self.out / self.PRODUCT, "".join(map(json_line, rows))))
        totals = [score.total for group in scores for score in group]
        summary = {"mean_score": finite_mean(totals), "unscored": sum(map(math.isnan, totals))}
        self.terminal.say(f"score: mean {summary['mean_score']:.3f}; {summary['unscored']} replies got no score")
        return summary | (self._report(scores, reward.logit_scale) if preferences else {})

    def _reply_rows(self, scores: list[list[Score]]) -> Iterator[dict[str, Any]]:
        for example, (score,) in zip(self.data.demonstrations(), scores, strict=True):
            parts = {f"score/{name}": part for name, part in score.parts.items()}
            yield to_record(example) | {"score": score.total, **parts}

    def _pair_rows(self, scores: list[list[Score]]) -> Iterator[dict[str, Any]]:
        """In the file's order, though each distinct answer was scored once."""
        totals = {
            repr((comparison.prompt.content, reply)): score.total
            for comparison, group in zip(self.data.comparisons(), scores, strict=True)
            for reply, score in zip(comparison.answers, group, strict=True)
        }
        for row in map(to_record, self.data.examples):
            yield row | {f"{side}_score": totals[repr((row["prompt"], row[side]))] for side in ("chosen", "rejected")}

    def _report(self, scores: list[list[Score]], scale: float) -> dict[str, Any]:
        pairs = [
            pair
            for group, (comparison, rated) in enumerate(zip(self.data.comparisons(), scores, strict=True))
            for pair in scored_pairs(
                group,
                comparison,
                [scale * each.total for each in rated],
                [len(text_of(a).split()) for a in comparison.answers],
            )
        ]
        report = assess_reward_model(pairs, self.notes | {"lengths": "in words"})
        self.write_report(report)
        return {"accuracy": float(report.accuracy.value)}
