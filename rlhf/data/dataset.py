"""A user's data, loaded once and then seen as prompts, demonstrations or comparisons."""

import hashlib
import json
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, cast

from rlhf.data.columns import PROMPT_FIELDS, Columns, Fields, known_columns, mapped_columns, with_nested
from rlhf.data.examples import (
    MAX_ANSWERS,
    Comparison,
    Content,
    Demonstration,
    Example,
    Pair,
    Preference,
    Prompt,
    prompt_in,
)
from rlhf.data.in_memory import as_sources
from rlhf.data.layouts import EXPECTED, Kind, recognise
from rlhf.data.leftovers import check_prompts, doubt_about_replies, leftovers
from rlhf.data.repeats import UNDECIDED, without_repeats
from rlhf.data.sources import joined, read_source
from rlhf.data.tables import Table, column_name
from rlhf.data.turns import last_prompt, shared_opening
from rlhf.data.values import map_text
from rlhf.errors import UserError

_RATED = {"score", "answers"}  # the fields that min_score applies to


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
    passed_on: tuple[str, ...] = ()
    """The columns that only reward functions can read."""
    unused: tuple[str, ...] = ()
    """The files, columns and message fields that nothing reads, each in words."""
    doubt: str | None = None
    """Why the replies are not trained on until the user maps a column."""
    ambiguity: str | None = None
    """Why they are not scored either."""
    best: "Data | None" = field(default=None, repr=False)
    """For rated answers, those that are fit to imitate."""

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the examples in order. It ignores the file's name, format and spelling."""
        digest = hashlib.sha256()
        for example in self.examples:
            digest.update(json.dumps(_record(example), sort_keys=True, default=str).encode())
        return digest.hexdigest()[:16]

    def unread(self, taken: Collection[str] = ()) -> list[str]:
        """All that a job leaves unused, if its reward functions take the columns `taken`."""
        names = set(map(column_name, taken))
        return [*(f"the column {name}" for name in self.passed_on if column_name(name) not in names), *self.unused]

    def prompts(self) -> list[Prompt]:
        if self.kind == "prompts":
            return list(cast(list[Prompt], self.examples))
        if self.kind == "demonstrations":
            demonstrations = cast(list[Demonstration], self.examples)
            return [replace(item.prompt, content=last_prompt(item)) for item in demonstrations]
        distinct: dict[Hashable, Prompt] = {}
        for index, pair in enumerate(self._preferences()):
            content = pair.prompt.content or shared_opening([pair.chosen, pair.rejected])
            # A pair without even a shared opening stays, as an empty prompt for the renderer to count.
            distinct.setdefault(_key(content) or index, replace(pair.prompt, content=content))
        return list(distinct.values())

    def demonstrations(self) -> list[Demonstration]:
        """The replies to imitate."""
        imitated = self.as_demonstrations()
        imitated._check_doubt()
        return imitated.replies()

    def replies(self) -> list[Demonstration]:
        """The same for scoring, where it does not matter if some are bad."""
        data = self.as_demonstrations()
        if data.ambiguity:
            raise UserError(data.ambiguity)
        return list(cast(list[Demonstration], data.examples))

    def as_demonstrations(self) -> "Data":
        """From rated answers the best, and from pairs each distinct chosen answer once. `dropped` follows suit."""
        if self.kind == "prompts":
            raise self._wrong_kind("demonstrations", "completion=COLUMN")
        if self.kind == "demonstrations" or self.best:
            return self.best or self
        distinct = {(_key(pair.prompt.content), _key(pair.chosen)): pair for pair in self._preferences()}
        examples: list[Example] = [Demonstration(pair.prompt, pair.chosen) for pair in distinct.values()]
        return replace(self, kind="demonstrations", examples=examples)

    def comparisons(self) -> list[Comparison]:
        """Pairs grouped by prompt. A repeated pair is one more vote, and is kept."""
        groups: dict[Hashable, list[Preference]] = {}
        for pair in self._preferences():
            key = _key(pair.prompt.content) or frozenset((_key(pair.chosen), _key(pair.rejected)))
            groups.setdefault(key, []).append(pair)
        self._check_doubt()
        return [comparison for group in groups.values() for comparison in _compare(group)]

    def _check_doubt(self) -> None:
        if self.doubt:
            raise UserError(self.doubt)

    def _preferences(self) -> list[Preference]:
        if self.kind != "preferences":
            raise self._wrong_kind("preferences", "chosen=COLUMN and rejected=COLUMN")
        return cast(list[Preference], self.examples)

    def _wrong_kind(self, wanted: Kind, mapping: str) -> UserError:
        return UserError(
            f"{self.source} holds {self.kind}, not {wanted}. Its columns are: {', '.join(self.columns)}. "
            f"Its layout is: {self.layout}. "
            f"Expected {EXPECTED[wanted]}. Other names need a column mapping, such as {mapping}."
        )


def load(source: Any, *, columns: Mapping[str, str] | None = None, split: str | None = None) -> Data:
    """Read a file, a folder, a Hub data set (`name` or `name:subset`) or what `InMemory` holds, or a list of these.

    `columns` maps our fields to the user's columns, and says what their labels mean.
    """
    if not (sources := as_sources(source)):
        raise UserError("data is an empty list.")
    names, mapping = list(map(str, sources)), columns or {}
    tables = joined([table for each in sources for table in read_source(each, split, known_columns(mapping))])
    tables = [with_nested(table, mapping) for table in tables]
    found = dict.fromkeys(name for table in tables for name in table.headers)
    for wanted, name in mapped_columns(mapping).items():
        if found and name not in found:
            raise UserError(
                f"{', '.join(names)}: there is no column {mapping[wanted]!r} to read {wanted} from. "
                f"Its columns are: {', '.join(found)}."
            )
    if "min_score" in mapping and all(_RATED.isdisjoint(Columns(table, mapping).names) for table in tables):
        raise UserError(f"{', '.join(names)}: min_score needs a column of ratings. Map score=COLUMN too.")
    return _together(", ".join(names), [_interpret(table, mapping) for table in tables])


def _interpret(table: Table, mapping: Mapping[str, str]) -> Data:
    filled = [row for row in table.rows if any(value not in (None, "") for value in row.values.values())]
    if not filled:
        raise UserError(f"{table.source} has no rows.")
    columns = Columns(replace(table, rows=filled), mapping)
    layout, rows = recognise(columns), [Fields(row, columns) for row in filled]

    def parsed(kind: Kind, results: Iterable[Example | str]) -> Data:
        dropped = Counter({"empty row": len(table.rows) - len(filled)})
        whole = _usable(results, dropped)
        data = Data(table.source, kind, layout.name, len(table.rows), dict(+dropped), columns.found, whole)
        results, cut = without_repeats(whole, columns)
        # Whole texts are a common layout of pairs. A lone reply may rightly begin with its prompt: "2 + 2 = 4".
        if cut and kind == "demonstrations" and "repeat" not in mapping:
            return replace(data, ambiguity=str(columns.error(UNDECIDED)))
        data = replace(data, examples=_usable(results, dropped), dropped=dict(+dropped))
        unit = "pairs" if kind == "preferences" else "rows"
        note = f"the repeat of the prompt that opens the replies of {cut} {unit} (repeat=keep keeps it)"
        return replace(data, layout=f"{layout.name}, repeating the prompt", unused=(note,)) if cut else data

    data = parsed(layout.kind, layout.parse(rows))
    best = parsed("demonstrations", layout.parse_best(rows)) if layout.parse_best else None
    if best and (unsure := layout.doubt_best(rows)):
        best = replace(best, doubt=str(columns.error(unsure)))
    if best and best.examples and not data.examples:
        data, best = best, None
    if not data.examples:
        reasons = ", ".join(f"{reason}: {count}" for reason, count in data.dropped.items())
        raise UserError(f"{table.source} has no usable rows ({reasons}).")
    if not any(prompt_in(example).content for example in data.examples):
        layout = replace(layout, fields=tuple(set(layout.fields) - set(PROMPT_FIELDS)))
    left, offered = leftovers(columns, layout), prompt_in(data.examples[0]).columns
    passed_on = tuple(table.headers[name] for name in left if name in offered)
    unused = (
        *(f"the column {table.headers[name] or name}" for name in left if name not in offered),
        *(f"the message field {name}" for name in sorted(columns.messages.unused)),
        *table.unused,
    )
    doubt = doubt_about_replies(columns, layout)
    check_prompts(columns, layout, data.examples)

    def accounted(part: Data) -> Data:
        return replace(part, passed_on=passed_on, unused=unused + part.unused, doubt=doubt or part.doubt)

    return replace(accounted(data), best=best and accounted(best))


def _usable(results: Iterable[Example | str], dropped: Counter[str]) -> list[Example]:
    examples = []
    for result in results:
        if isinstance(result, str):
            dropped[result] += 1
        else:
            examples.append(result)
    return examples


def _together(source: str, parts: list[Data]) -> Data:
    """Data of several kinds is of the kind that all of it can serve as."""
    if len(parts) == 1:
        return replace(parts[0], source=source, best=parts[0].best and replace(parts[0].best, source=source))
    kinds = {part.kind for part in parts}
    if "prompts" in kinds:
        parts = [replace(part, kind="prompts", examples=list(part.prompts()), best=None) for part in parts]
    elif "demonstrations" in kinds:
        parts = [part.as_demonstrations() for part in parts]
    rated = any(part.best for part in parts)
    return Data(
        source=source,
        kind=parts[0].kind,
        layout="; ".join(f"{part.layout} ({part.source})" for part in parts),
        rows=sum(part.rows for part in parts),
        dropped=dict(sum((Counter(part.dropped) for part in parts), Counter())),
        columns=tuple(dict.fromkeys(name for part in parts for name in part.columns)),
        examples=[example for part in parts for example in part.examples],
        passed_on=tuple(dict.fromkeys(name for part in parts for name in part.passed_on)),
        unused=tuple(dict.fromkeys(name for part in parts for name in part.unused)),
        doubt=next((part.doubt for part in parts if part.doubt), None),
        ambiguity=next((part.ambiguity for part in parts if part.ambiguity), None),
        best=_together(source, [part.as_demonstrations() for part in parts]) if rated else None,
    )


def to_record(example: Example) -> dict[str, Any]:
    """An example as a row that `load` would read. Half an emoji in another column is spelled out, as UTF-8 has none."""
    return map_text(_record(example), lambda text: text.encode(errors="backslashreplace").decode())


def _record(example: Example) -> dict[str, Any]:
    if isinstance(example, Prompt):
        return {"prompt": example.content, **{key: v for key, v in example.columns.items() if key == column_name(key)}}
    if isinstance(example, Demonstration):
        return _record(example.prompt) | {"completion": example.reply}
    margin = {"margin": example.margin} if example.margin else {}
    return _record(example.prompt) | {"chosen": example.chosen, "rejected": example.rejected} | margin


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
