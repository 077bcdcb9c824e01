"""The shapes that people keep their data in, and which of them a set of columns is."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from rlhf.data.columns import (
    ANSWER_FIELDS,
    CONVERSATION_COLUMNS,
    Columns,
    Fields,
)
from rlhf.data.examples import Example
from rlhf.data.files import Row
from rlhf.data.ratings import parse_rated_lists, parse_rated_rows
from rlhf.data.rows import (
    attempt,
    parse_completion,
    parse_conversation,
    parse_duel,
    parse_pair,
    parse_plain_text,
    parse_prompt,
)

Kind = Literal["preferences", "demonstrations", "prompts"]
EXPECTED = {
    "preferences": "chosen and rejected; answer_a, answer_b and winner; or answers and scores",
    "demonstrations": "prompt and completion; instruction and output; messages; or text",
    "prompts": "prompt",
}
_OBJECTS = re.compile(r"\s*\[\s*\{")


@dataclass(frozen=True, slots=True)
class Layout:
    """`parse` gives the examples of the rows, and for each that cannot be used, the reason."""

    name: str
    kind: Kind
    parse: Callable[[Sequence[Fields]], Iterator[Example | str]]


def recognise(columns: Columns, rows: Sequence[Row]) -> Layout:
    """The layout that the user's mapping points to, or else the richest that the columns allow."""

    def has(*fields: str) -> bool:
        return all(field in columns for field in fields)

    def most_prompts_repeat() -> bool:
        counts = Counter(str(row.values.get(columns.names["prompt"])) for row in rows)
        return sum(count for count in counts.values() if count > 1) > len(rows) / 2

    def lists_candidates() -> bool:
        """A bare list under `answers` holds those that a reward function should accept."""
        if columns.names["answers"] != "answers" or "answers" in asked or has("scores") or has("ranks"):
            return True
        return any(_OBJECTS.match(str(row.values.get("answers"))) for row in rows)

    def has_replies() -> bool:
        contents = (Fields(row, columns).content("prompt") for row in rows)
        ends = [turns[-1]["role"] for turns in contents if isinstance(turns, list) and turns]
        return "assistant" in ends

    asked = columns.mapped.keys()
    if not asked & {"completion", "text"} or asked & set(ANSWER_FIELDS):
        if has("chosen", "rejected") and not asked & {"answer_a", "answers", "ranked"}:
            return Layout("chosen and rejected", "preferences", _each(parse_pair))
        if has("answer_a", "answer_b", "winner") and not asked & {"answers", "ranked"}:
            return Layout("two answers and a winner", "preferences", _each(parse_duel))
        if has("prompt", "ranked") or (has("prompt", "answers") and lists_candidates()):
            return Layout("several answers a row", "preferences", parse_rated_lists)
        for together in (("chosen", "rejected"), ("answer_a", "answer_b", "winner")):
            found = [field for field in together if has(field) and field in {"chosen", "rejected", *asked}]
            if found:
                missing = " and ".join(field for field in together if not has(field))
                raise columns.error(f"found {found[0]} but no {missing}. Map it with field=column.")
    if has("prompt", "completion") and "text" not in asked:
        if asked & {"score", "rank"} or ((has("score") or has("rank")) and most_prompts_repeat()):
            return Layout("one rated answer a row", "preferences", parse_rated_rows)
        return Layout("prompt and completion", "demonstrations", _each(parse_completion))
    if has("prompt") and "text" not in asked:
        if columns.names["prompt"] in CONVERSATION_COLUMNS and has_replies():
            return Layout("conversations", "demonstrations", _each(parse_conversation))
        return Layout("prompts", "prompts", _each(parse_prompt))
    if has("text"):
        return Layout("plain text", "demonstrations", _each(parse_plain_text))
    expected = "; ".join(EXPECTED.values())
    raise columns.error(f"no known layout. Expected {expected}. Map other names with field=column.")


def _each(parse: Callable[[Fields], Example]) -> Callable[[Sequence[Fields]], Iterator[Example | str]]:
    return lambda rows: (attempt(parse, row) for row in rows)
