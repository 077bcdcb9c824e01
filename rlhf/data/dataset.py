"""A user's data, loaded once and then seen as prompts, demonstrations or comparisons."""

import hashlib
import json
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, cast

from rlhf.data.columns import Columns, Fields, known_columns
from rlhf.data.examples import Comparison, Content, Demonstration, Example, Pair, Preference, Prompt
from rlhf.data.files import read_rows
from rlhf.data.layouts import EXPECTED, Kind, recognise
from rlhf.data.turns import last_prompt, shared_opening
from rlhf.errors import UserError

# A comparison goes through the model in one piece, so a prompt with more answers than this gives several.
MAX_ANSWERS = 64


@dataclass(frozen=True)
class Data:
    """`rows` were read. `dropped` counts rows, or pairs where a prompt has several rated answers."""

    source: str
    kind: Kind
    layout: str
    rows: int
    dropped: dict[str, int]
    columns: tuple[str, ...]
    examples: list[Example] = field(repr=False)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the examples in order. It ignores the file's name, format and spelling."""
        digest = hashlib.sha256()
        for example in self.examples:
            digest.update(json.dumps(to_record(example), sort_keys=True, default=str).encode())
        return digest.hexdigest()[:16]

    def prompts(self) -> list[Prompt]:
        if self.kind == "prompts":
            return list(cast(list[Prompt], self.examples))
        if self.kind == "demonstrations":
            return [replace(item.prompt, content=last_prompt(item)) for item in self.demonstrations()]
        distinct: dict[Hashable, Prompt] = {}
        for index, pair in enumerate(self._preferences()):
            content = pair.prompt.content or shared_opening([pair.chosen, pair.rejected])
            # A pair without even a shared opening stays, as an empty prompt for the codec to count.
            distinct.setdefault(_key(content) or index, replace(pair.prompt, content=content))
        return list(distinct.values())

    def demonstrations(self) -> list[Demonstration]:
        """From preferences, each distinct chosen answer once."""
        if self.kind == "demonstrations":
            return list(cast(list[Demonstration], self.examples))
        if self.kind == "prompts":
            raise self._wrong_kind("demonstrations", "completion=COLUMN")
        distinct = {(_key(pair.prompt.content), _key(pair.chosen)): pair for pair in self._preferences()}
        return [Demonstration(pair.prompt, pair.chosen) for pair in distinct.values()]

    def comparisons(self) -> list[Comparison]:
        """Pairs grouped by prompt. A repeated pair is one more vote, and is kept."""
        groups: dict[Hashable, list[Preference]] = {}
        for pair in self._preferences():
            key = _key(pair.prompt.content) or frozenset((_key(pair.chosen), _key(pair.rejected)))
            groups.setdefault(key, []).append(pair)
        return [comparison for group in groups.values() for comparison in _compare(group)]

    def _preferences(self) -> list[Preference]:
        if self.kind != "preferences":
            raise self._wrong_kind("preferences", "chosen=COLUMN and rejected=COLUMN")
        return cast(list[Preference], self.examples)

    def _wrong_kind(self, wanted: Kind, mapping: str) -> UserError:
        return UserError(
            f"{self.source} holds {self.kind}, not {wanted}. Its columns are: {', '.join(self.columns)}. "
            f"Expected {EXPECTED[wanted]}. Other names need a column mapping, such as {mapping}."
        )


def load(source: str, *, columns: Mapping[str, str] | None = None, split: str | None = None) -> Data:
    """Read a local file, a saved `datasets` folder or a Hub data set (`name` or `name:subset`).

    `columns` maps our fields to the user's columns, and `a_wins`, `b_wins` and `tie` to winner labels.
    """
    source = str(source)
    rows = read_rows(source, split, known_columns(columns or {}))
    filled = [row for row in rows if any(value not in (None, "") for value in row.values.values())]
    if not filled:
        raise UserError(f"{source} has no rows.")
    names = Columns(source, list(dict.fromkeys(name for row in filled for name in row.values)), columns or {})
    layout = recognise(names, filled)
    examples: list[Example] = []
    dropped = Counter({"empty row": len(rows) - len(filled)})
    for example in layout.parse([Fields(row, names) for row in filled]):
        if isinstance(example, str):
            dropped[example] += 1
        else:
            examples.append(example)
    if not examples:
        reasons = ", ".join(f"{reason}: {count}" for reason, count in (+dropped).items())
        raise UserError(f"{source} has no usable rows ({reasons}).")
    if all(map(_repeats_its_prompt, examples)):
        examples = [_without_repeat(cast(Preference, pair)) for pair in examples]
    return Data(source, layout.kind, layout.name, len(rows), dict(+dropped), names.found, examples)


def to_record(example: Example) -> dict[str, Any]:
    """An example as a row that `load` would read."""
    if isinstance(example, Prompt):
        return {"prompt": example.content, **example.columns}
    if isinstance(example, Demonstration):
        return to_record(example.prompt) | {"completion": example.reply}
    margin = {"margin": example.margin} if example.margin else {}
    return to_record(example.prompt) | {"chosen": example.chosen, "rejected": example.rejected} | margin


def _repeats_its_prompt(example: Example) -> bool:
    """Asked of the whole file, since a single reply to "Hello" may well begin with "Hello"."""
    if not isinstance(example, Preference) or not isinstance(prompt := example.prompt.content, str):
        return False
    sides = (example.chosen, example.rejected)
    return bool(prompt) and all(isinstance(s, str) and s.startswith(prompt) and s != prompt for s in sides)


def _without_repeat(pair: Preference) -> Preference:
    length = len(pair.prompt.content)
    return replace(pair, chosen=pair.chosen[length:], rejected=pair.rejected[length:])


def _key(content: Content) -> Hashable:
    return content if isinstance(content, str) else (json.dumps(content, sort_keys=True, default=str),)


def _compare(group: list[Preference]) -> Iterator[Comparison]:
    positions: dict[Hashable, int] = {}
    answers: list[Content] = []
    pairs: list[Pair] = []
    for pair in group:
        keys = _key(pair.chosen), _key(pair.rejected)
        if len(answers) + sum(key not in positions for key in keys) > MAX_ANSWERS:
            yield Comparison(group[0].prompt, tuple(answers), tuple(pairs))
            positions, answers, pairs = {}, [], []
        for key, answer in zip(keys, (pair.chosen, pair.rejected), strict=True):
            if positions.setdefault(key, len(answers)) == len(answers):
                answers.append(answer)
        pairs.append(Pair(positions[keys[0]], positions[keys[1]], pair.margin))
    yield Comparison(group[0].prompt, tuple(answers), tuple(pairs))
