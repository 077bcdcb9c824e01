"""`rlhf score`: a reward's opinion of the completions in a file."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from rlhf import data
from rlhf.commands.examples import kept
from rlhf.commands.reward_model import scored_pairs
from rlhf.commands.rewards import load_reward, report_shortened
from rlhf.config.schema import ScoreSettings
from rlhf.core.masked import finite_mean
from rlhf.data.dataset import to_record
from rlhf.evaluation import assess_reward_model
from rlhf.rewards.completion import Completion
from rlhf.rewards.total import Score, WeightedReward
from rlhf.runs.lineage import lineages
from rlhf.runs.result import Summary
from rlhf.runs.run import Run
from rlhf.runs.seen import was_seen
from rlhf.runtime.storage import json_line, write_text

Group = tuple[data.Prompt, Sequence[data.Content]]


def score(run: Run[ScoreSettings]) -> Summary:
    rows, preferences = run.data, run.data.kind == "preferences"
    groups: Sequence[Group] = (
        [(each.prompt, each.answers) for each in rows.comparisons()]
        if preferences
        else [(each.prompt, [each.reply]) for each in rows.replies()]
    )
    reward = load_reward(run)
    assert reward
    kept(run, rows, data.Encoded(list(rows.examples), {}, 0), "pairs" if preferences else "rows", reward.columns)
    run.begin()

    scores: list[list[Score]] = []
    for span in run.rounds("score", range(len(groups))):
        scores += run.cluster.map(partial(_rate, reward, groups[span.start : span.stop]), [1] * len(span))
    report_shortened(run, reward)

    records = _pair_records(rows, scores) if preferences else _completion_records(rows, scores)
    run.on_main(lambda: write_text(run.staging / "scores.jsonl", "".join(map(json_line, records))))
    totals = [each.total for group in scores for each in group]
    summary = {"mean_score": finite_mean(totals), "unscored": sum(map(math.isnan, totals))}
    run.say(f"mean {summary['mean_score']:.3f}; {summary['unscored']} completions got no score")
    return summary | (_report(run, scores, reward.logit_scale) if preferences else {})


def _rate(reward: WeightedReward, groups: Sequence[Group], mine: list[int]) -> list[list[Score]]:
    scores = iter(reward([Completion(groups[at][0], reply) for at in mine for reply in groups[at][1]]))
    return [[next(scores) for _ in groups[at][1]] for at in mine]


def _completion_records(rows: data.Data, scores: list[list[Score]]) -> Iterator[dict[str, Any]]:
    for example, (each,) in zip(rows.replies(), scores, strict=True):
        yield to_record(example) | {"score": each.total} | {f"score/{name}": part for name, part in each.parts.items()}


def _pair_records(rows: data.Data, scores: list[list[Score]]) -> Iterator[dict[str, Any]]:
    """In the file's order, though each distinct answer was scored once."""
    totals = {
        repr((comparison.prompt.content, reply)): each.total
        for comparison, group in zip(rows.comparisons(), scores, strict=True)
        for reply, each in zip(comparison.answers, group, strict=True)
    }
    for row in map(to_record, rows.examples):
        yield row | {f"{side}_score": totals[repr((row["prompt"], row[side]))] for side in ("chosen", "rejected")}


def _report(run: Run[ScoreSettings], scores: list[list[Score]], scale: float | None) -> Summary:
    """On the pairs whose prompts no reward model was trained on."""
    models = lineages(run.settings.reward).values()
    seen = frozenset().union(*(each.seen for each in models))
    pairs = [
        pair
        for group, (comparison, rated) in enumerate(zip(run.data.comparisons(), scores, strict=True))
        if not was_seen(comparison, seen)
        for pair in scored_pairs(
            group,
            comparison,
            [(scale or 1) * each.total for each in rated],
            [len(data.text_of(answer).split()) for answer in comparison.answers],
        )
    ]
    if trained := len(run.data.examples) - len(pairs):
        run.notes["left out"] = note = f"{trained} pairs whose prompts the reward model was trained on"
        run.say(f"the accuracy leaves out {note}" + ("" if pairs else ", so there is no report"))
    if not pairs:
        return {"accuracy": None}
    held_out = all(each.is_known for each in models)
    report = assess_reward_model(pairs, run.notes, held_out=held_out, log_odds=bool(scale), length_unit="words")
    run.write_report(report)
    return {"accuracy": float(report.accuracy.value)}
