"""Rated or ranked answers to a prompt become pairs, and the best of them demonstrations."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any

from rlhf.data.columns import PROMPT_FIELDS, Fields
from rlhf.data.examples import MAX_ANSWERS, Content, Example
from rlhf.data.rows import attempt, demonstration, objection, preference
from rlhf.data.tables import column_name
from rlhf.data.values import parse_list, parse_number

_GROUP = 16  # answers that are paired with each other, where a prompt has more than MAX_ANSWERS


@dataclass(frozen=True, slots=True)
class Rated:
    """One answer and its score, higher being better."""

    row: Fields
    answer: Content
    score: float | None
    is_rank: bool = False
    objection: str = ""  # from its label


def rated_lists(rows: Sequence[Fields]) -> list[list[Rated]]:
    """The answers to each prompt, from a row that holds them all."""
    return [[Rated(row, *each) for each in _read_list(row)] for row in rows]


def _read_list(row: Fields) -> list[tuple[Content, float | None, bool]]:
    field = "ranked" if "ranked" in row.columns else "answers"
    if not row.has(field):
        return []
    by = next((by for by in ("ranked", "scores", "ranks") if by in row.columns), None)
    if by is None:
        return row.read(field, lambda value: [_read_object(row, item) for item in parse_list(value)])
    answers = row.read(field, lambda value: list(map(row.columns.messages.content, parse_list(value))))
    if by == "ranked":
        return [(answer, -position, True) for position, answer in enumerate(answers)]
    numbers = row.read(by, lambda value: list(map(parse_number, parse_list(value))))
    if len(numbers) != len(answers):
        raise row.error(by, f"{len(numbers)} values for {len(answers)} answers")
    is_rank = by == "ranks"
    return [(answer, -n if n and is_rank else n, is_rank) for answer, n in zip(answers, numbers, strict=True)]


def _read_object(row: Fields, value: Any) -> tuple[Content, float | None, bool]:
    item = {column_name(key): part for key, part in value.items()} if isinstance(value, dict) else {}
    text = next((key for key in ("response", "answer", "completion", "text", "content") if key in item), None)
    by = next((key for key in ("score", "rating", "reward", "overall_score", "rank") if key in item), None)
    if not text or not by:
        raise ValueError("the answers have no order. Map scores or ranks, or map ranked if the best comes first")
    answer, number = row.columns.messages.content(item.pop(text)), parse_number(item.pop(by))
    row.columns.messages.note(item, "assistant")
    return answer, -number if number and by == "rank" else number, by == "rank"


def rated_rows(rows: Sequence[Fields], by: str, *, labelled: bool) -> list[list[Rated]]:
    """The answers to each prompt, from a row for each answer with its "score" or "rank"."""
    groups: dict[str, list[Rated]] = {}
    for row in rows:
        number = row.read(by, parse_number)
        context = (row.read(field, str) for field in PROMPT_FIELDS[1:] if row.has(field))
        score = -number if number and by == "rank" else number
        rated = Rated(row, row.content("completion"), score, by == "rank", objection(row) if labelled else "")
        groups.setdefault(str([row.content("prompt"), *context]), []).append(rated)
    return list(groups.values())


def pairs(prompts: list[list[Rated]]) -> Iterator[Example | str]:
    """Every pair that has a winner, and for each of the others the reason."""
    for answers in prompts:
        if len(answers) < 2:
            yield "fewer than two answers"
        for first, second in (pair for group in _groups(answers) for pair in combinations(group, 2)):
            if first.score is None or second.score is None:
                yield "no score given"
            elif first.score == second.score:
                yield "tie"
            else:
                better, worse = (first, second) if first.score > second.score else (second, first)
                if better.objection and not worse.objection:
                    yield "rating and label disagree"
                else:
                    yield attempt(preference, answers[0].row, better.answer, worse.answer)


def _groups(answers: list[Rated]) -> list[list[Rated]]:
    """Pairs grow with the square of the answers, so many are dealt into small groups that each span the scores."""
    if len(answers) <= MAX_ANSWERS:
        return [answers]
    ordered, count = sorted(answers, key=lambda each: each.score or 0), math.ceil(len(answers) / _GROUP)
    return [ordered[start::count] for start in range(count)]


def best(prompts: list[list[Rated]], min_score: float | None) -> Iterator[Example | str]:
    """The answers that reach `min_score`. Without one, each prompt's best, if in the upper half of the scale."""
    scores = [each.score for answers in prompts for each in answers if each.score is not None]
    middle = (min(scores, default=0) + max(scores, default=0)) / 2
    for answers in prompts:
        top = _top(answers)
        for each in answers:
            if each.objection:
                yield each.objection
            elif each.score is None:
                yield "no score given"
            elif min_score is not None and each.score < min_score:
                yield "rated below min_score"
            elif min_score is None and each.score < max(top, middle):
                yield "not the best answer" if each.score < top else "rated in the lower half of the scale"
            else:
                yield attempt(demonstration, each.row, each.answer)


def _top(answers: list[Rated]) -> float:
    return max((each.score for each in answers if each.score is not None and not each.objection), default=-math.inf)


def doubt_about_scale(prompts: list[list[Rated]]) -> str | None:
    """Why the lowest and highest rating may not be the ends of one scale, which `best` takes them for."""
    files: dict[str, list[float]] = {}
    for each in (each for answers in prompts for each in answers):
        if each.score is not None and not each.is_rank:
            files.setdefault(each.row.row.file, []).append(each.score)
    if not (scores := sorted(score for part in files.values() for score in part)):
        return None
    low, high = scores[0], scores[-1]
    tops = [top for top in map(_top, prompts) if top > -math.inf]

    def matters(start: float, end: float) -> bool:
        """Whether other answers would be imitated on this scale."""
        return any((2 * top < start + end) != (2 * top < low + high) for top in tops)

    ask = "Set columns to min_score=NUMBER, the lowest rating to imitate."
    if high - low <= 1 and not low < 0.5 < high:  # from 0 to 1 is a whole scale
        return f"the ratings run only from {low:g} to {high:g}, which does not show their scale. {ask}"
    for file, part in files.items():
        if max(part) - min(part) < 0.75 * (high - low) and any(2 * top < low + high for top in tops):
            return (
                f"the ratings run from {low:g} to {high:g}, but in {file} from {min(part):g} to {max(part):g}. "
                f"Put the files on one scale if they are not. {ask}"
            )
    few = max(1, len(scores) // 20)
    # Low ratings are often rare, so they are strays only below zero, where -99 may stand for none.
    for start, end in ((low, scores[-few - 1]), (scores[few] if low < 0 else low, high)) if len(scores) > 3 else ():
        if 0 < end - start < (high - low) / 2 and matters(start, end):
            return f"the ratings run from {low:g} to {high:g}, but nearly all from {start:g} to {end:g}. {ask}"
    return None
