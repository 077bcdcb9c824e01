"""Rows that know where they came from, whatever format they were read from."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from rlhf.errors import UserError

MAX_ROW_CHARACTERS = 2_000_000


@dataclass(frozen=True, slots=True)
class Row:
    """Values by column name. In a spreadsheet every value is text, even one that spells a list."""

    place: str
    values: dict[str, Any]
    spreadsheet: bool = False

    @property
    def file(self) -> str:
        """The place without its line or row number."""
        return self.place.rpartition(", ")[0]


@dataclass(frozen=True)
class Table:
    source: str
    rows: list[Row]
    headers: dict[str, str]
    """Each column's name, and its header as the file spells it. A column without one is named by its number."""
    classes: dict[str, list[str]] = field(default_factory=dict)
    """The class names of each `ClassLabel` column."""
    unused: tuple[str, ...] = ()
    """The parts of the source that are in no row."""


class Struct(dict[str, Any]):
    """An object from Arrow, which gives it a null for every key that only other rows have."""


@lru_cache(maxsize=1024)
def column_name(header: str) -> str:
    """`" Response A"` and `"response_a"` name the same column."""
    return "_".join(header.lower().replace("-", " ").split())


def column_names(place: str, headers: Iterable[str]) -> list[str]:
    names = list(map(column_name, headers))
    seen = set()
    for name in filter(None, names):
        if name in seen:
            raise UserError(f"{place}: two columns are named {name!r}, letter case and spaces aside.")
        seen.add(name)
    return names


def table_of(source: str, records: Iterable[tuple[str, Any]], *, spreadsheet: bool = False) -> Table:
    """From each record's place and value. A bare list is a conversation."""
    rows = []
    names: dict[tuple[str, ...], list[str]] = {}
    for place, record in records:
        if isinstance(record, list):
            record = {"messages": record}
        if not isinstance(record, dict):
            raise UserError(f'{place}: expected an object such as {{"prompt": ...}}, found {record!r:.60}.')
        if (headers := tuple(record)) not in names:
            names[headers] = column_names(place, headers)
        rows.append(Row(place, dict(zip(names[headers], record.values(), strict=True)), spreadsheet))
    return Table(source, rows, {name: header for key in names for name, header in zip(names[key], key, strict=True)})


def numbered(source: str, records: Iterable[Any]) -> Iterator[tuple[str, Any]]:
    for number, record in enumerate(records, 1):
        place = f"{source}, row {number}"
        check_size(place, len(str(record)))
        yield place, record


def check_size(place: str, characters: int) -> None:
    if characters > MAX_ROW_CHARACTERS:
        raise UserError(f"{place}: the row is over the limit of {MAX_ROW_CHARACTERS:,} characters.")
