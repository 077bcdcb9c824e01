"""Data that is given as a Python object instead of a name. No library is imported to tell what it is."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from os import PathLike
from typing import Any

from rlhf.errors import UserError


@dataclass(frozen=True, eq=False, repr=False)
class InMemory:
    """A list of dicts, a pandas `DataFrame`, or a `Dataset` or `DatasetDict`. It prints as its type and size."""

    rows: Any

    def __post_init__(self) -> None:
        kind = type(self.rows).__name__
        if is_instance(self.rows, "datasets", "IterableDataset", "IterableDatasetDict"):
            raise UserError(
                f"data is an {kind}, which may have no end. Load it without streaming, or take its first rows: "
                "Dataset.from_list(list(stream.take(N)), stream.features)."
            )
        if not isinstance(self.rows, list | tuple) and not _is_table(self.rows):
            raise UserError(
                f"data is of the type {kind}. Give a name, a list of dicts, a pandas DataFrame, "
                "or a Dataset or DatasetDict."
            )

    def __repr__(self) -> str:
        count = sum(map(len, self.rows.values())) if isinstance(self.rows, dict) else len(self.rows)
        return f"<{type(self.rows).__name__} of {count:,} row{'s' * (count != 1)}>"


def as_sources(data: Any) -> list[str | InMemory]:
    """The sources in what a user gave as data. A list holds either several sources, or the rows of one."""
    is_rows = isinstance(data, list | tuple) and any(map(_is_row, data))
    sources = data if isinstance(data, list | tuple) and not is_rows else [data]
    return [
        str(each) if isinstance(each, str | PathLike) else each if isinstance(each, InMemory) else InMemory(each)
        for each in sources
    ]


def is_instance(value: Any, library: str, *classes: str) -> bool:
    """An object of a library's class can exist only once that library has been imported."""
    return library in sys.modules and isinstance(value, tuple(getattr(sys.modules[library], name) for name in classes))


def _is_table(value: Any) -> bool:
    return is_instance(value, "pandas", "DataFrame") or is_instance(value, "datasets", "Dataset", "DatasetDict")


def _is_row(value: Any) -> bool:
    """A bare list is a conversation."""
    return isinstance(value, Mapping | list) and not _is_table(value)
