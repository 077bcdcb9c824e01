"""`rlhf score`: a reward's opinion of the replies in a file."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from rlhf import data
from rlhf.commands.seen import was_seen
from rlhf.commands.stage import Stage, lineages
from rlhf.commands.supervised import scored_pairs
from rlhf.config.schema import ScoreSettings
from rlhf.core.masked import finite_mean
from rlhf.data.dataset import to_record
from rlhf.data.turns import text_of
from rlhf.evaluation import assess_reward_model
from rlhf.rewards.completion import Completion
from rlhf.rewards.total import Score
from rlhf.runtime.storage import json_line, write_text


class Scoring(Stage[ScoreSettings]):
    COMMAND = "score"
    OUTPUTS = ("scores.jsonl", "report.html", "report.json")

    def work(self) -> dict[str, Any]:
        examples = self.data.examples
        preferences = self.data.kind == "preferences"
        groups: Sequence[tuple[data.Prompt, Sequence[data.Content]]] = (
            [(each.prompt, each.answers) for each in self.data.comparisons()]
            if preferences
            else [(each.prompt, [each.reply]) for each in self.data.replies()]
        )
        reward = self.load_reward()
        self.kept(data.Encoded(list(examples), {}, 0), "pairs" if preferences else "rows")
        self.begin()

        def rate(mine: list[int]) -> list[list[Score]]:
            scores = iter(reward([Completion(groups[at][0], reply) for at in mine for reply in groups[at][1]]))
            return [[next(scores) for _ in groups[at][1]] for at in mine]

        scores = self.scoring_rounds(reward, len(groups), rate)
        rows = self._pair_rows(scores) if preferences else self._reply_rows(scores)
        self.write(lambda: write_text(self.staging / self.OUTPUTS[0], "".join(map(json_line, rows))))
        totals = [score.total for group in scores for score in group]
        summary = {"mean_score": finite_mean(totals), "unscored": sum(map(math.isnan, totals))}
        self.terminal.say(f"score: mean {summary['mean_score']:.3f}; {summary['unscored']} replies got no score")
        return summary | (self._report(scores, reward.logit_scale) if preferences else {})

    def _reply_rows(self, scores: list[list[Score]]) -> Iterator[dict[str, Any]]:
        for example, (score,) in zip(self.data.replies(), scores, strict=True):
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

    def _report(self, scores: list[list[Score]], scale: float | None) -> dict[str, Any]:
        """On the pairs whose prompts no reward model was trained on."""
        models = lineages(self.settings.reward).values()
        seen = frozenset().union(*(each.seen for each in models))
        pairs = [
            pair
            for group, (comparison, rated) in enumerate(zip(self.data.comparisons(), scores, strict=True))
            if not was_seen(comparison, seen)
            for pair in scored_pairs(
                group,
                comparison,
                [(scale or 1) * each.total for each in rated],
                [len(text_of(a).split()) for a in comparison.answers],
            )
        ]
        if trained := len(self.data.examples) - len(pairs):
            self.notes["left out"] = note = f"{trained} pairs whose prompts the reward model was trained on"
            self.say(f"the accuracy leaves out {note}" + ("" if pairs else ", so there is no report"))
        if not pairs:
            return {"accuracy": None}
        held_out = all(each.is_known for each in models)
        report = assess_reward_model(pairs, self.notes, held_out=held_out, log_odds=bool(scale), length_unit="words")
        self.write_report(report)
        return {"accuracy": float(report.accuracy.value)}
