"""Which of the user's columns holds which of our fields, and a row's values read through that mapping."""

import ast
import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from rlhf.data.examples import Content
from rlhf.data.files import Row, column_name
from rlhf.data.turns import parse_text, parse_transcript, parse_turn
from rlhf.errors import UserError

T = TypeVar("T")

CONVERSATION_COLUMNS = ("messages", "conversations", "conversation")
ANSWER_FIELDS = ("chosen", "rejected", "margin", "answer_a", "answer_b", "winner", "answers", "ranked")
_ANSWER_WORDS = ("response", "answer", "completion", "output", "conversation", "text", "summary", "option")
_SIDES = [
    (f"{word}{a}", f"{word}{b}")
    for word in _ANSWER_WORDS
    for a, b in (("_a", "_b"), ("a", "b"), ("_0", "_1"), ("0", "1"), ("_1", "_2"), ("1", "2"))
] + [("a", "b")]
# A field is found under its own name, and failing that under the first of these.
_ALIASES = {
    "prompt": (*CONVERSATION_COLUMNS, "instruction", "question", "query", "problem", "input"),
    "input": ("context",),
    "system": ("system_prompt",),
    "history": (),
    "tools": (),
    "chosen": ("preferred_output", "chosen_response", "response_chosen", "chosen_answer"),
    "rejected": ("non_preferred_output", "rejected_response", "response_rejected", "rejected_answer"),
    "margin": (),
    "answer_a": (),
    "answer_b": (),
    "winner": ("better_response_id", "preference", "preferred", "choice", "label"),
    "answers": ("responses", "completions", "outputs", "candidates"),
    "scores": ("ratings", "rewards"),
    "ranks": (),
    "ranked": ("ranked_answers", "ranked_responses"),
    "completion": ("response", "output", "answer"),
    "score": ("rating", "reward"),
    "rank": (),
    "text": (),
    "solution": (),
}
_LABEL_FIELDS = ("a_wins", "b_wins", "tie")
_TIES = ("tie", "tie_(bothbad)", "both_bad", "both", "neither", "draw", "equal", "same")
_SPELLED_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']""")


def label_name(value: Any) -> str:
    """1, "1" and 1.0 are the same label."""
    return "_".join(parse_text(value).lower().split()).removesuffix(".0")


def known_columns(mapping: Mapping[str, str]) -> set[str]:
    """The names that mark a table's header: those that the user mapped, or else the usual ones."""
    mapped = {column_name(str(column)) for field, column in mapping.items() if field not in _LABEL_FIELDS}
    return mapped or {name for field, aliases in _ALIASES.items() for name in (field, *aliases)}


class Columns:
    """The columns of a data set, and the one that each field is read from."""

    def __init__(self, source: str, found: Sequence[str], mapping: Mapping[str, str]) -> None:
        self.source, self.found = source, tuple(found)
        self.mapped = {field: self._checked(field, str(column)) for field, column in mapping.items()}
        self.names = {field: name for field, name in self.mapped.items() if field in _ALIASES}
        free = set(found) - set(self.names.values())
        sides = next((pair for pair in _SIDES if free.issuperset(pair)), None)
        if sides:
            self.names = dict(zip(("answer_a", "answer_b"), sides, strict=True)) | self.names
        for field, aliases in _ALIASES.items():
            name = next((name for name in (field, *aliases) if name in free), None)
            if name and field not in self.names and self._fits(field, name):
                self.names[field] = name
                free.remove(name)
        # UltraChat and its kin keep the first question as `prompt`, beside the whole conversation.
        if "prompt" not in self.mapped and not self.names.keys() & {*ANSWER_FIELDS, "completion"} - {"winner"}:
            self.names.update(("prompt", name) for name in CONVERSATION_COLUMNS if name in free)
        self.winners = self._winner_labels()

    def __contains__(self, field: str) -> bool:
        return field in self.names

    def error(self, problem: str) -> UserError:
        return UserError(f"{self.source}: {problem} Its columns are: {', '.join(self.found)}.")

    def _checked(self, field: str, column: str) -> str:
        if field in _LABEL_FIELDS:
            return column
        if field not in _ALIASES:
            fields = ", ".join([*_ALIASES, *_LABEL_FIELDS])
            raise UserError(f"Unknown field {field!r} in the column mapping. Write field=column, with: {fields}.")
        if column_name(column) not in self.found:
            raise self.error(f"there is no column {column!r} to read {field} from.")
        return column_name(column)

    def _fits(self, field: str, name: str) -> bool:
        prompt = self.names.get("prompt")
        if field == "input":
            # Beside a bare `prompt` it is left to reward functions, as the input of a test may be.
            replies = {"completion", "response", "output", "chosen"} & {*self.found, *self.mapped}
            return prompt in ("instruction", "question", "query") or (prompt == "prompt" and bool(replies))
        # Beside `prompt`, an `answer` is by custom the ground truth for a reward function.
        return not (name == "answer" and prompt in ("prompt", "problem", *CONVERSATION_COLUMNS))

    def _winner_labels(self) -> dict[str, str]:
        labels = dict.fromkeys(_TIES, "tie")
        for side in "ab":
            name = self.names.get(f"answer_{side}", side)
            words = [side, name, f"model_{side}", f"response_{side}", f"answer_{side}"]
            # A number is taken only from the column's own name: 1 means either side in public data.
            labels |= dict.fromkeys(words + re.findall(r"\d+$", name), f"{side}_wins")
        for outcome in _LABEL_FIELDS:
            if outcome in self.mapped:
                labels |= dict.fromkeys(map(label_name, self.mapped[outcome].split("|")), outcome)
        return labels


@dataclass(frozen=True, slots=True)
class Fields:
    """One row, read by field. Every complaint names the row's place and the user's own column."""

    row: Row
    columns: Columns

    def error(self, field: str, problem: str) -> UserError:
        return UserError(f"{self.row.place}, field {self.columns.names[field]!r}: {problem}.")

    def has(self, field: str) -> bool:
        value = self.row.values.get(self.columns.names.get(field, ""))
        return field in self.columns and value == value and value not in (None, "", [])

    def read(self, field: str, parse: Callable[[Any], T]) -> T:
        if self.columns.names[field] not in self.row.values:
            raise self.error(field, "missing from this row")
        try:
            return parse(self.row.values[self.columns.names[field]])
        except ValueError as error:
            raise self.error(field, str(error)) from None

    def content(self, field: str) -> Content:
        spelled = self.row.spreadsheet or self.columns.names[field] in CONVERSATION_COLUMNS
        return self.read(field, _parse_spelled_content if spelled else parse_content)

    def others(self, *consumed: str) -> dict[str, Any]:
        """The columns that reward functions receive."""
        names = {"prompt", *(self.columns.names.get(field) for field in ("prompt", *consumed))}
        values = self.row.values
        others = {name: values.get(name) for name in self.columns.found if name not in names}
        verl = values.get("reward_model")
        if isinstance(verl, dict) and "ground_truth" in verl:
            others = dict.fromkeys(("ground_truth", "solution"), verl["ground_truth"]) | others
        if "solution" in self.columns:
            others["solution"] = values.get(self.columns.names["solution"])
        return others


def parse_content(value: Any) -> Content:
    if isinstance(value, dict):
        value = value.get("messages", [value])
    if isinstance(value, list):
        return [parse_turn(turn) for turn in value]
    text = parse_text(value)
    return parse_transcript(text) or text


def _parse_spelled_content(value: Any) -> Content:
    spelled = isinstance(value, str) and _SPELLED_MESSAGES.match(value)
    return parse_content(parse_list(value) if spelled else value)


def parse_list(value: Any) -> list[Any]:
    """A list, which a cell may spell in JSON or, as pandas writes it, in Python."""
    if isinstance(value, str):
        for parse in (json.loads, ast.literal_eval):
            try:
                return parse_list(parse(value)) if value.lstrip().startswith("[") else _not_a_list(value)
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                continue
    return value if isinstance(value, list) else _not_a_list(value)


def _not_a_list(value: Any) -> list[Any]:
    raise ValueError(f"expected a list, found {value!r:.60}")


def parse_number(value: Any) -> float | None:
    """A finite number, or None for an empty cell."""
    if not parse_text(value).strip():
        return None
    try:
        if math.isfinite(float(value)):
            return float(value)
    except (ValueError, TypeError, OverflowError):
        pass
    raise ValueError(f"expected a number such as 4 or 0.5, found {value!r:.60}")
