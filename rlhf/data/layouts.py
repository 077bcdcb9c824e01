"""The shapes that people keep their data in, and which of them a set of columns is."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

from rlhf.data.columns import ANSWER_FIELDS, CONVERSATION_COLUMNS, PROMPT_FIELDS, Columns, Fields
from rlhf.data.examples import Example
from rlhf.data.ratings import Rated, best, doubt_about_scale, pairs, rated_lists, rated_rows
from rlhf.data.rows import (
    attempt,
    heeding,
    parse_completion,
    parse_conversation,
    parse_duel,
    parse_pair,
    parse_plain_text,
    parse_prompt,
)

Kind = Literal["preferences", "demonstrations", "prompts"]
Parser = Callable[[Sequence[Fields]], Iterator[Example | str]]
"""Gives the examples of the rows, and for each that cannot be used, the reason."""
EXPECTED = {
    "preferences": "chosen and rejected; answer_a, answer_b and winner; or answers and scores",
    "demonstrations": "prompt and completion; instruction and output; messages; or text",
    "prompts": "prompt",
}
_OBJECTS = re.compile(r"\s*\[\s*\{")


@dataclass(frozen=True, slots=True)
class Layout:
    name: str
    kind: Kind
    fields: tuple[str, ...]
    """Those that `parse` reads."""
    parse: Parser
    parse_best: Parser | None = None
    """For rated answers, those that are fit to imitate."""
    doubt_best: Callable[[Sequence[Fields]], str | None] = lambda rows: None
    """Why `parse_best` may choose wrongly."""


def recognise(columns: Columns) -> Layout:
    """The layout that the user's mapping points to, or else the richest that the columns allow."""
    rows, asked = columns.table.rows, columns.mapped.keys()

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
        return any(isinstance(turns, list) and turns and turns[-1]["role"] == "assistant" for turns in contents)

    if not asked & {"completion", "text"} or asked & set(ANSWER_FIELDS):
        if has("chosen", "rejected") and not asked & {"answer_a", "answers", "ranked"}:
            return _by_row("chosen and rejected", "preferences", ("chosen", "rejected", "margin"), parse_pair)
        if has("answer_a", "answer_b", "winner") and not asked & {"answers", "ranked"}:
            fields = ("answer_a", "answer_b", "winner", "margin")
            return _by_row("two answers and a winner", "preferences", fields, parse_duel)
        if has("prompt", "ranked") or (has("prompt", "answers") and lists_candidates()):
            order = ("ranked",) if has("ranked") else ("answers", "scores" if has("scores") else "ranks")
            return _rated("several answers a row", order, rated_lists, columns)
        for together in (("chosen", "rejected"), ("answer_a", "answer_b", "winner")):
            found = [field for field in together if has(field) and field in {"chosen", "rejected", *asked}]
            if found:
                missing = " and ".join(field for field in together if not has(field))
                raise columns.error(f"found {found[0]} but no {missing}. Map it with field=column.")
    if has("prompt", "completion") and "text" not in asked:
        by = "rank" if "rank" in asked or not has("score") else "score"
        if has(by) and "min_score" not in asked and (by in asked or most_prompts_repeat()):
            labelled = _is_labelled(columns)
            group = partial(rated_rows, by=by, labelled=labelled)
            return _rated("one rated answer a row", ("completion", by, *["label"] * labelled), group, columns)
        return _demonstrations("prompt and completion", ("completion", "reasoning"), parse_completion, columns)
    if has("prompt") and "text" not in asked:
        if columns.names["prompt"] in CONVERSATION_COLUMNS and has_replies():
            return _demonstrations("conversations", (), parse_conversation, columns)
        return _by_row("prompts", "prompts", (), parse_prompt)
    if has("text"):
        return _demonstrations("plain text", ("text",), parse_plain_text, columns)
    expected = "; ".join(EXPECTED.values())
    raise columns.error(f"no known layout. Expected {expected}. Map other names with field=column.")


def unknown_label(columns: Columns) -> str | None:
    """A value of the `label` field that says neither good nor bad."""
    name = columns.names["label"]
    for row in {str(row.values[name]): row for row in columns.filled(name)}.values():
        value = columns.value(row, name)
        if isinstance(value, list | dict) or Fields(row, columns).meaning("label", columns.labels) is None:
            return f"{value!r:.40}"
    return None


def _is_labelled(columns: Columns) -> bool:
    return "label" in columns and any(columns.filled(columns.names["label"])) and not unknown_label(columns)


def _by_row(name: str, kind: Kind, fields: tuple[str, ...], parse: Callable[[Fields], Example]) -> Layout:
    return Layout(name, kind, (*PROMPT_FIELDS, *fields), lambda rows: (attempt(parse, row) for row in rows))


def _demonstrations(name: str, fields: tuple[str, ...], parse: Callable[[Fields], Example], columns: Columns) -> Layout:
    # Beside plain text, a label is more often the text's class than a verdict on it.
    if ("text" not in fields or "label" in columns.mapped) and _is_labelled(columns):
        fields += ("label",)
    if columns.min_score is not None and "score" in columns:
        fields += ("score",)
    return _by_row(name, "demonstrations", fields, partial(heeding, fields, parse))


def _rated(
    name: str, fields: tuple[str, ...], group: Callable[[Sequence[Fields]], list[list[Rated]]], columns: Columns
) -> Layout:
    fields = (*PROMPT_FIELDS, *fields, "margin")
    return Layout(
        name,
        "preferences",
        fields,
        lambda rows: pairs(group(rows)),
        lambda rows: best(group(rows), columns.min_score),
        lambda rows: doubt_about_scale(group(rows)) if columns.min_score is None else None,
    )
