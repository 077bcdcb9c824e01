"""Which of the user's columns holds which of our fields, and a row's values read through that mapping."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, TypeVar

from rlhf.data.examples import Content
from rlhf.data.messages import MessageReader, spells_messages
from rlhf.data.tables import Row, Table, column_name
from rlhf.data.values import BAD_LABELS, GOOD_LABELS, is_empty, nested_fields, parse_label, parse_nested, parse_number
from rlhf.data.verdicts import names_a_fault
from rlhf.errors import UserError

T = TypeVar("T")

CONVERSATION_COLUMNS = ("messages", "conversations", "conversation")
PROMPT_COLUMNS = ("prompt", *CONVERSATION_COLUMNS, "instruction", "question", "query", "problem", "input")
CONTEXT_FIELDS = ("input", "system", "history", "tools")
PROMPT_FIELDS = ("prompt", *CONTEXT_FIELDS, "chat_template_kwargs")
ANSWER_FIELDS = ("chosen", "rejected", "margin", "answer_a", "answer_b", "winner", "answers", "ranked")
_ANSWER_WORDS = ("response", "answer", "completion", "output", "conversation", "text", "summary", "option")
_SIDES = [
    (f"{word}{a}", f"{word}{b}")
    for word in _ANSWER_WORDS
    for a, b in (("_a", "_b"), ("a", "b"), ("_0", "_1"), ("0", "1"), ("_1", "_2"), ("1", "2"))
] + [("a", "b")]
# A field is found under its own name, and failing that under the first of these.
_ALIASES = {
    "prompt": PROMPT_COLUMNS[1:],
    "input": ("context",),
    "system": ("system_prompt",),
    "history": (),
    "tools": ("functions",),
    "chat_template_kwargs": (),
    "chosen": ("preferred_output", "chosen_response", "response_chosen", "chosen_answer"),
    "rejected": (
        "non_preferred_output",
        "rejected_response",
        "response_rejected",
        "rejected_answer",
        "rejected_messages",
    ),
    "margin": (),
    "answer_a": (),
    "answer_b": (),
    "winner": ("better_response_id", "preference", "preferred", "choice", "label"),
    "answers": ("responses", "completions", "outputs", "candidates"),
    "scores": ("ratings", "rewards"),
    "ranks": (),
    "ranked": ("ranked_answers", "ranked_responses"),
    "completion": ("response", "output", "answer"),
    "reasoning": (),
    "label": ("kto_tag", "desirable"),
    "score": ("rating", "reward"),
    "rank": (),
    "text": (),
    "solution": (),
}
# These are mapped to values, and not to one column.
_VALUE_FIELDS = ("a_wins", "b_wins", "tie", "good", "bad", "min_score", "repeat", "unused")
_TIES = ("tie", "tie_(bothbad)", "both_bad", "both", "neither", "draw", "equal", "same")
SAMPLE = 100
"""How many of a column's values show what it holds."""


def mapped_columns(mapping: Mapping[str, str]) -> dict[str, str]:
    """The fields that the user mapped to columns."""
    if unknown := mapping.keys() - {*_ALIASES, *_VALUE_FIELDS}:
        fields = ", ".join([*_ALIASES, *_VALUE_FIELDS])
        raise UserError(f"Unknown field {min(unknown)!r} in the column mapping. Write field=column, with: {fields}.")
    return {field: column_name(str(column)) for field, column in mapping.items() if field in _ALIASES}


def known_columns(mapping: Mapping[str, str]) -> set[str]:
    """The names that mark a table's header: those that the user mapped, and the usual ones."""
    usual = {name for field, aliases in _ALIASES.items() for name in (field, *aliases)}
    return usual | set(mapped_columns(mapping).values())


def with_nested(table: Table, mapping: Mapping[str, str]) -> Table:
    """With a column for each mapped name, such as `metadata.label`, that lies inside another column."""
    for name in mapped_columns(mapping).values():
        outer = name.partition(".")[0]
        if name not in table.headers and outer in table.headers:
            inner = [{path: v for path, _, v in nested_fields(outer, row.values.get(outer))} for row in table.rows]
            if any(name in fields for fields in inner):
                both = zip(table.rows, inner, strict=True)
                rows = [replace(row, values=row.values | {name: fields.get(name)}) for row, fields in both]
                table = replace(table, rows=rows, headers=table.headers | {name: name})
    return table


class Columns:
    """The columns of a table, and the one that each field is read from."""

    def __init__(self, table: Table, mapping: Mapping[str, str]) -> None:
        self.table = table
        self.found = tuple(dict.fromkeys(name for row in table.rows for name in row.values))
        self.names = {field: name for field, name in mapped_columns(mapping).items() if name in self.found}
        self.mapped = {field: str(mapping[field]) for field in _VALUE_FIELDS if field in mapping} | self.names
        self.ignored = set(map(column_name, self._values("unused")))
        self._find_fields(set(self.found) - set(self.names.values()) - self.ignored)
        self.messages = MessageReader(self.ignored)
        self.spelled = {name for name in self.found if name in CONVERSATION_COLUMNS or self._spells_messages(name)}
        self.winners = self._winner_labels()
        self.labels = self._reply_labels()
        try:
            self.min_score = parse_number(self.mapped.get("min_score"))
        except ValueError as error:
            raise UserError(f"min_score in the column mapping: {error}.") from None

    def __contains__(self, field: str) -> bool:
        return field in self.names

    def error(self, problem: str) -> UserError:
        return UserError(f"{self.table.source}: {problem} Its columns are: {', '.join(self.found)}.")

    def filled(self, name: str) -> Iterator[Row]:
        """The rows that have a value in this column."""
        return (row for row in self.table.rows if not is_empty(row.values.get(name)))

    def value(self, row: Row, name: str) -> Any:
        """A class is read by its name. `datasets` gives -1 to a row that has none."""
        value, classes = row.values.get(name), self.table.classes.get(name)
        if classes and isinstance(value, int):
            return classes[value] if 0 <= value < len(classes) else None
        return value

    def _find_fields(self, free: set[str]) -> None:
        sides = next((pair for pair in _SIDES if free.issuperset(pair)), None)
        if sides:
            self.names = dict(zip(("answer_a", "answer_b"), sides, strict=True)) | self.names
        for field, aliases in _ALIASES.items():
            name = next((name for name in (field, *aliases) if name in free), None)
            if name and field not in self.names and self._fits(field, name):
                self.names[field] = name
                free -= {name} - {"label"}  # a `label` is a winner in one layout, and marks bad replies in others
        # UltraChat and its kin keep the first question as `prompt`, beside the whole conversation.
        if "prompt" not in self.mapped and not self.names.keys() & {*ANSWER_FIELDS, "completion"} - {"winner"}:
            self.names.update(("prompt", name) for name in CONVERSATION_COLUMNS if name in free)
        # ms-swift adds a rejected reply to a demonstration. A bare `rejected` may be a verdict on it instead.
        has_reply = "rejected" in self.mapped or self.names.get("rejected", "rejected") != "rejected"
        if has_reply and not self.names.keys() & {"chosen", "answer_a"} and "completion" not in self.mapped:
            if "completion" in self:
                self.names["chosen"] = self.names.pop("completion")
            elif self.names.get("prompt") in CONVERSATION_COLUMNS:
                self.names["chosen"] = self.names.pop("prompt")

    def _fits(self, field: str, name: str) -> bool:
        prompt = self.names.get("prompt")
        if field == "input":
            # Beside a bare `prompt` it is left to reward functions, as the input of a test may be.
            replies = {"completion", "response", "output", "chosen"} & {*self.found, *self.mapped}
            return prompt in ("instruction", "question", "query") or (prompt == "prompt" and bool(replies))
        if name == "functions":
            return prompt in CONVERSATION_COLUMNS
        # Beside `prompt`, an `answer` is by custom the ground truth for a reward function.
        is_truth = name == "answer" and prompt in ("prompt", "problem", *CONVERSATION_COLUMNS)
        return not is_truth and field != "reasoning"  # which may be an annotator's, so it must be mapped

    def _spells_messages(self, name: str) -> bool:
        """Asked of the whole column, since one reply may well be a message in JSON."""
        spelled = [spells_messages(row.values[name]) for row in islice(self.filled(name), SAMPLE)]
        return 2 * sum(spelled) > len(spelled)

    def _values(self, field: str) -> list[str]:
        return self.mapped[field].split("|") if field in self.mapped else []

    def mapped_labels(self, *outcomes: str) -> dict[str, str]:
        return {parse_label(value): outcome for outcome in outcomes for value in self._values(outcome)}

    def _reply_labels(self) -> dict[str, str]:
        """Labels that the user gives replace the usual ones, which would be the wrong way round for `toxic`."""
        reversed_ = "label" in self and names_a_fault(self.table.headers[self.names["label"]])
        usual = {} if reversed_ else {"good": GOOD_LABELS, "bad": BAD_LABELS}
        labels = {label: outcome for outcome in usual if outcome not in self.mapped for label in usual[outcome]}
        return labels | self.mapped_labels("good", "bad")

    def _winner_labels(self) -> dict[str, str]:
        labels = dict.fromkeys(_TIES, "tie")
        for side in "ab":
            name = self.names.get(f"answer_{side}", side)
            words = [side, name, f"model_{side}", f"response_{side}", f"answer_{side}"]
            # A number is taken only from the column's own name: 1 means either side in public data.
            labels |= dict.fromkeys(words + re.findall(r"\d+$", name), f"{side}_wins")
        return labels | self.mapped_labels("a_wins", "b_wins", "tie")


@dataclass(frozen=True, slots=True)
class Fields:
    """One row, read by field. Every complaint names the row's place and the user's own column."""

    row: Row
    columns: Columns

    def error(self, field: str, problem: str) -> UserError:
        return UserError(f"{self.row.place}, field {self.columns.names[field]!r}: {problem}.")

    def has(self, field: str) -> bool:
        return field in self.columns.names and not is_empty(self.row.values.get(self.columns.names[field]))

    def read(self, field: str, parse: Callable[[Any], T]) -> T:
        name = self.columns.names[field]
        if name not in self.row.values:
            raise self.error(field, "missing from this row")
        try:
            return parse(self.columns.value(self.row, name))
        except ValueError as error:
            raise self.error(field, str(error)) from None

    def content(self, field: str) -> Content:
        return self.read(field, lambda value: self.parse_content(self.columns.names[field], value))

    def parse_content(self, name: str, value: Any) -> Content:
        if isinstance(value, str) and (self.row.spreadsheet or name in self.columns.spelled) and spells_messages(value):
            value = parse_nested(value)
        return self.columns.messages.content(value)

    def meaning(self, field: str, meanings: Mapping[str, str]) -> str | None:
        """What the row's label stands for: "" if it has none, and None if it is not understood."""
        label = self.read(field, parse_label)
        if not label or label in meanings:
            return label and meanings[label]
        number = str(self.row.values[self.columns.names[field]])  # a class is also known by a number that was mapped
        return self.columns.mapped_labels(*set(meanings.values())).get(number)

    def others(self, *consumed: str) -> dict[str, Any]:
        """The columns that reward functions receive, each under our name for it and under its own header."""
        names = {"prompt", *(self.columns.names.get(field) for field in ("prompt", *consumed))}
        values, headers = self.row.values, self.columns.table.headers
        passed = (name for name in self.columns.found if name not in names and (headers[name] or not name))
        others = {key: values.get(name) for name in passed for key in (name, headers[name])}
        verl = values.get("reward_model")
        if isinstance(verl, dict) and "ground_truth" in verl:
            others = dict.fromkeys(("ground_truth", "solution"), verl["ground_truth"]) | others
        if "solution" in self.columns:
            others["solution"] = values.get(self.columns.names["solution"])
        return others
