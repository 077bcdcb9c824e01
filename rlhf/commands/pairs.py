"""`rlhf pairs`: preference data, from a reward's opinion of sampled completions."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import Any

from rlhf import data
from rlhf.commands.cut_off import cut_column
from rlhf.commands.examples import at_most, encode_prompts
from rlhf.commands.models import load_frozen
from rlhf.commands.rewards import report_shortened
from rlhf.commands.tasks import columns_read, load_task, roll_out
from rlhf.config.schema import PairsSettings
from rlhf.data.turns import is_blank
from rlhf.errors import UserError
from rlhf.generation import Sampler
from rlhf.rollout import Episode
from rlhf.runs.result import Summary
from rlhf.runs.run import Run
from rlhf.runtime.storage import json_line, write_text


def pairs(run: Run[PairsSettings]) -> Summary:
    settings, task = run.settings, load_task(run)
    policy = load_frozen(run, settings.model)
    prompts = at_most(run, encode_prompts(run, policy, columns_read(run, task)))
    is_raw = not policy.renderer.is_chat and any(isinstance(each.prompt.content, str) for each in prompts)
    if is_raw and task.interaction and not task.interaction.schemas:
        raise UserError("episodes on raw text cannot be written as pairs of conversations: set format to chat")
    sampler = Sampler(policy)
    run.begin()

    rows: list[dict[str, Any]] = []
    left_out: Counter[str] = Counter()
    cut_off = 0
    for span in run.rounds("pairs", range(len(prompts))):
        for group in roll_out(run, sampler, task, prompts, span):
            rows += _rows(group, policy.renderer, settings.min_gap, left_out)
            cut_off += sum(not each.stopped for each in group)

    report_shortened(run, task.reward)
    line = ", ".join([f"{len(rows)} pairs", *(f"{number} left out ({why})" for why, number in left_out.items())])
    if not rows:
        advice = ". Raise max_new_tokens." if "cut while reasoning" in left_out else ""
        raise UserError(f"the reward preferred no completion to another: {line}{advice}")
    run.on_main(lambda: write_text(run.staging / "pairs.jsonl", "".join(map(json_line, rows))))
    run.say(line)
    if cut_off:
        count = settings.samples_per_prompt * len(prompts)
        limit = "a limit" if task.interaction else "max_new_tokens"
        run.say(f"{cut_off} of {count} completions were cut off at {limit}, and are marked so")
    return {"pairs": len(rows), "replies_cut": cut_off, "left_out": dict(left_out)}


def _rows(
    group: Sequence[Episode], renderer: data.Renderer, min_gap: float, left_out: Counter[str]
) -> Iterator[dict[str, Any]]:
    thinking = {id(each) for each in group if _ends_in_thought(each, renderer)}
    for pair in combinations(group, 2):
        rejected, chosen = sorted(pair, key=lambda each: each.score.total)
        gap, contents = chosen.score.total - rejected.score.total, [each.completion.content for each in pair]
        if thinking & {*map(id, pair)}:
            left_out["cut while reasoning"] += 1
        elif math.isnan(gap):
            left_out["no reward"] += 1
        elif chosen.completion.prompt.content != rejected.completion.prompt.content:
            left_out["different first observations"] += 1
        elif any(map(is_blank, contents)):
            left_out["empty reply"] += 1
        elif gap <= min_gap or contents[0] == contents[1]:
            left_out["too close"] += 1
        else:
            sides = {"chosen": chosen, "rejected": rejected}
            row = {"prompt": chosen.completion.prompt.content} | {side: _answer(each) for side, each in sides.items()}
            row |= {f"{side}_reward": each.score.total for side, each in sides.items()}
            yield row | {cut_column(side): _is_open(each, renderer) for side, each in sides.items()}


def _is_open(episode: Episode, renderer: data.Renderer) -> bool:
    """At the limit on turns, the last turn has still ended."""
    return not episode.stopped and episode.transcript.ids[-1] not in renderer.stop_ids


def _answer(episode: Episode) -> Any:
    prompt, reply = episode.completion.prompt.content, episode.completion.reply
    return episode.completion.messages or (
        reply if isinstance(prompt, str) else [{"role": "assistant", "content": reply}]
    )


def _ends_in_thought(episode: Episode, renderer: data.Renderer) -> bool:
    """Stored as text, such a completion would be trained as an answer after a thought that it never closed."""
    if not episode.completion.reasoning or "</think>" in episode.completion.reply:
        return False
    ids, (start, _) = episode.transcript.ids, episode.transcript.spans[-1]
    return not renderer.reply_message(ids[start:], ids[:start])["content"].strip()
