"""Python objects become a table, with the values that a file of the same rows would give."""

from collections.abc import Iterable, Mapping
from typing import Any

from rlhf.data.in_memory import is_instance
from rlhf.data.tables import Struct, Table, column_names, numbered, table_of
from rlhf.errors import UserError


def read_records(source: str, records: Iterable[Any]) -> Table:
    try:
        return table_of(source, numbered(source, map(_plain, records)))
    except RecursionError:
        raise UserError(f"{source} has a row that contains itself.") from None


def read_frame(source: str, frame: Any) -> Table:
    """An index that has a name is a column."""
    frame = frame.reset_index([name for name in frame.index.names if name is not None and name not in frame.columns])
    column_names(source, map(str, frame.columns))  # a dict would keep only the last of two equal names
    return read_records(source, (dict(zip(frame.columns, cells, strict=True)) for cells in frame.to_numpy(object)))


def _plain(value: Any, mapping: type[dict[str, Any]] = dict) -> Any:
    """A copy in Python's own types, with None for a missing value."""
    if type(value) is str:
        return value
    if isinstance(value, Mapping):
        return mapping({str(key): _plain(part, mapping) for key, part in value.items()})
    if isinstance(value, list | tuple):
        return [_plain(part, mapping) for part in value]
    if hasattr(value, "tolist"):  # numpy's and torch's. An array of objects is how pandas gives a list from Arrow
        return _plain(value.tolist(), Struct)
    is_missing = is_instance(value, "pandas.api.typing", "NAType") or value != value
    return None if is_missing else value
