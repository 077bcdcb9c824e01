"""Several rated or ranked answers to a prompt become every pair of them that has a winner."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any

from rlhf.data.columns import (
    Fields,
    parse_content,
    parse_list,
    parse_number,
)
from rlhf.data.examples import Content, Example
from rlhf.data.files import column_name
from rlhf.data.rows import CONTEXT_FIELDS, attempt, preference


@dataclass(frozen=True, slots=True)
class Rated:
    """One answer and its score, higher being better."""

    answer: Content
    score: float | None


def parse_rated_lists(rows: Sequence[Fields]) -> Iterator[Example | str]:
    for row in rows:
        yield from _all_pairs(row, _read_rated_list(row))


def _read_rated_list(row: Fields) -> list[Rated]:
    field = "ranked" if "ranked" in row.columns else "answers"
    if not row.has(field):
        return []
    if field == "ranked":
        return row.read(field, lambda value: [_rated(a, -n) for n, a in enumerate(parse_list(value))])
    for by, sign in (("scores", 1), ("ranks", -1)):
        if by in row.columns:
            answers = row.read(field, lambda value: list(map(parse_content, parse_list(value))))
            numbers = row.read(by, lambda value: list(map(parse_number, parse_list(value))))
            if len(numbers) != len(answers):
                raise row.error(by, f"{len(numbers)} values for {len(answers)} answers")
            return [Rated(a, n and sign * n) for a, n in zip(answers, numbers, strict=True)]
    return row.read(field, lambda value: list(map(_rated_object, parse_list(value))))


def _rated(answer: Any, score: float | None) -> Rated:
    return Rated(parse_content(answer), score)


def _rated_object(value: Any) -> Rated:
    item = {column_name(key): part for key, part in value.items()} if isinstance(value, dict) else {}
    texts = [item[key] for key in ("response", "answer", "completion", "text", "content") if key in item]
    for key in ("score", "rating", "reward", "overall_score", "rank"):
        if texts and key in item:
            number = parse_number(item[key])
            return _rated(texts[0], -number if number and key == "rank" else number)
    raise ValueError("the answers have no order. Map scores or ranks, or map ranked if the best comes first")


def parse_rated_rows(rows: Sequence[Fields]) -> Iterator[Example | str]:
    groups: dict[str, tuple[Fields, list[Rated]]] = {}
    for row in rows:
        by_rank = "rank" in row.columns.mapped or "score" not in row.columns
        number = row.read("rank" if by_rank else "score", parse_number)
        key = str([row.content("prompt"), *(row.read(field, str) for field in CONTEXT_FIELDS if row.has(field))])
        rated = Rated(row.content("completion"), -number if number and by_rank else number)
        groups.setdefault(key, (row, []))[1].append(rated)
    for row, answers in groups.values():
        yield from _all_pairs(row, answers)


def _all_pairs(row: Fields, answers: list[Rated]) -> Iterator[Example | str]:
    if len(answers) < 2:
        yield "fewer than two answers"
    for first, second in combinations(answers, 2):
        if first.score is None or second.score is None:
            yield "no score given"
        elif first.score == second.score:
            yield "tie"
        else:
            better, worse = (first, second) if first.score > second.score else (second, first)
            yield attempt(preference, row, better.answer, worse.answer)
