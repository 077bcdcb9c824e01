"""A file, a saved folder or a Hub data set becomes rows that know where they came from.

Text formats are parsed by the standard library, since Arrow's type inference would turn the answer
"007" into 7 and "None" into a missing value, and would lose the line numbers.
"""

import csv
import gzip
import json
import re
import zlib
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

from rlhf.errors import UserError

MAX_ROW_CHARACTERS = 2_000_000
_MOST_TITLE_LINES = 5
_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt", ".parquet")


@dataclass(frozen=True, slots=True)
class Row:
    """Values by column name. In a spreadsheet every value is text, even one that spells a list."""

    place: str
    values: dict[str, Any]
    spreadsheet: bool = False


@lru_cache(maxsize=1024)
def column_name(header: str) -> str:
    """`" Response A"` and `"response_a"` name the same column."""
    return "_".join(header.lower().replace("-", " ").split())


def read_rows(source: str, split: str | None, known: Collection[str]) -> list[Row]:
    """`known` are column names, by which a table's header is told from a title above it."""
    path = Path(source).expanduser()
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if path.is_file():
        if split is not None:
            raise UserError(f"{source} is a single file, so it has no split named {split!r}.")
        try:
            return list(_read_file(path, suffix, known))
        except UnicodeDecodeError:
            raise UserError(f"{source} is not UTF-8 text. Save it again with the UTF-8 encoding.") from None
        except (OSError, EOFError, zlib.error) as error:
            raise UserError(f"Cannot read {source}: {error}") from None
    looks_local = suffix in _SUFFIXES or source.startswith(("/", ".", "~")) or source.count("/") > 1
    if looks_local and not path.is_dir():
        raise UserError(f"No such file or folder: {source}")
    return list(_numbered(source, _read_dataset(source, path, split)))


def _read_file(path: Path, suffix: str, known: Collection[str]) -> Iterator[Row]:
    if suffix not in _SUFFIXES:
        raise UserError(f"Cannot read {path}: save it as one of {', '.join(_SUFFIXES)}, gzipped or not.")
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    if suffix == ".parquet":
        with opener(path, "rb") as file:
            yield from _numbered(str(path), _read_parquet(path, file))
        return
    with opener(path, "rt", encoding="utf-8-sig") as file:
        if suffix in (".csv", ".tsv"):
            yield from _read_table(path, file, known)
        elif suffix == ".txt":
            for number, line in _filled_lines(path, file):
                yield Row(f"{path}, line {number}", {"text": line.rstrip("\n")})
        elif _is_one_document(file, suffix):
            yield from _numbered(str(path), _read_document(path, file))
        else:
            for number, line in _filled_lines(path, file):
                yield _row(f"{path}, line {number}", _parse_json(path, line.rstrip(), number))


def _lines(path: Path, file: IO[str]) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
        _check_size(f"{path}, line {number}", len(line))
        yield line


def _filled_lines(path: Path, file: IO[str]) -> Iterator[tuple[int, str]]:
    return ((number, line) for number, line in enumerate(_lines(path, file), 1) if not line.isspace())


def _is_one_document(file: IO[str], suffix: str) -> bool:
    """JSON Lines is often saved as .json (`datasets` does so), and an array as .jsonl."""
    first, _, rest = file.read(MAX_ROW_CHARACTERS).lstrip().partition("\n")
    file.seek(0)
    one_object_a_line = first.rstrip().endswith("}") and rest.lstrip().startswith("{")
    return first.startswith("[") or (suffix == ".json" and bool(first) and not one_object_a_line)


def _read_document(path: Path, file: IO[str]) -> list[Any]:
    document = _parse_json(path, file.read(), 1)
    if isinstance(document, dict):
        wrapped = (document.get(key) for key in ("data", "rows", "examples", "train"))
        return next((rows for rows in wrapped if isinstance(rows, list)), [document])
    return document if isinstance(document, list) else [document]


def _parse_json(path: Path, text: str, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        place = f"{path}, line {first_line + error.lineno - 1}"
        raise UserError(f"{place}: not valid JSON at character {error.colno} ({error.msg}).") from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path}, line {first_line}: not usable JSON ({error}).") from None


def _header_line(top: list[str], known: Collection[str]) -> int:
    """The first line with any text, unless that is a title: narrower, and with fewer known names, than a later line."""
    cells = ([cell for cell in re.split(r'[,;\t|"\n]', line) if cell.strip()] for line in top)
    filled = [(number, line) for number, line in enumerate(cells) if line][:_MOST_TITLE_LINES]
    if not filled or top[filled[0][0]].lower().startswith("sep="):
        return filled[0][0] if filled else 0
    best, header = max(filled, key=lambda each: sum(column_name(cell) in known for cell in each[1]))
    titled = all(len(line) < max(len(header), 2) for number, line in filled if number < best)
    return best if titled else filled[0][0]


def _read_table(path: Path, file: IO[str], known: Collection[str]) -> Iterator[Row]:
    lines = _lines(path, file)
    opening = list(islice(lines, 1000)) or [""]
    skipped = _header_line(opening, known)
    first, lines = opening[skipped], chain(opening[skipped + 1 :], lines)
    delimiter = max("\t,;|" if ".tsv" in path.name.lower() else ",;\t|", key=first.count)
    if first.lower().startswith("sep="):  # Excel's way to state the delimiter
        delimiter, first = first[4:5] or delimiter, "\n"
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    top = [first, *islice(lines, 1)]
    # A leading space is part of a reply, unless the header too has one after every delimiter.
    spaced = all(0 < line.count(delimiter) == line.count(delimiter + " ") for line in top)
    reader = csv.reader(chain(top, lines), delimiter=delimiter, skipinitialspace=spaced, strict=True)
    header: list[str] = []
    while True:
        place = f"{path}, line {skipped + reader.line_num + 1}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            raise UserError(f"{place}: {error}. Quote the cell, and double each quote inside it.") from None
        if cells is None:
            return
        _check_size(place, sum(map(len, cells)))
        if not any(map(str.strip, cells)):
            continue
        if not header:
            header = _column_names(place, cells)
            while not header[-1]:
                header.pop()
        elif len(cells) < len(header) or any(map(str.strip, cells[len(header) :])):
            raise UserError(
                f"{place}: {len(cells)} cells under a header of {len(header)} ({', '.join(header)}). "
                f"A cell that holds {delimiter!r} must be quoted."
            )
        else:
            yield Row(place, {name: cell for name, cell in zip(header, cells, strict=False) if name}, True)


def _read_parquet(path: Path, file: IO[bytes]) -> Iterator[Any]:
    import pyarrow.parquet

    try:
        for batch in pyarrow.parquet.ParquetFile(file).iter_batches(batch_size=1024):
            yield from _records(batch)
    except pyarrow.ArrowException as error:
        raise UserError(f"Cannot read {path}: {error}") from None


def _read_dataset(source: str, path: Path, split: str | None) -> Iterable[Any]:
    import datasets

    try:
        if (path / "state.json").exists() or (path / "dataset_dict.json").exists():
            dataset = datasets.load_from_disk(str(path))
        else:
            name, _, subset = (str(path), "", "") if path.is_dir() else source.partition(":")
            dataset = datasets.load_dataset(name, subset or None, split=split)
            split = None
    except Exception as error:  # the Hub client, Arrow and `datasets` share no base class
        raise UserError(f"{source} is not a file, and loading it as a data set failed: {error}") from None
    if isinstance(dataset, datasets.DatasetDict):
        name = split or (next(iter(dataset)) if len(dataset) == 1 else "train")
        if name not in dataset:
            raise UserError(f"{source} has no split {name!r}. Choose one of: {', '.join(dataset)}.")
        dataset = dataset[name]
    elif split not in (None, dataset.split):
        raise UserError(f"{source} holds a single table, so it has no split named {split!r}.")
    return chain.from_iterable(map(_records, dataset.with_format("arrow").iter(1024)))


def _records(batch: Any) -> list[Any]:
    """`datasets` stores values of mixed types, such as messages with differing keys, as JSON text."""
    import pyarrow

    def decoded(value: Any, kind: Any) -> Any:
        if value is not None and isinstance(kind, pyarrow.JsonType):
            return json.loads(value)
        if isinstance(value, dict):
            return {name: decoded(part, kind.field(name).type) for name, part in value.items()}
        if isinstance(value, list) and hasattr(kind, "value_type"):
            return [decoded(part, kind.value_type) for part in value]
        return value

    return [decoded(record, batch.schema) for record in batch.to_pylist()]


def _numbered(source: str, records: Iterable[Any]) -> Iterator[Row]:
    for number, record in enumerate(records, 1):
        place = f"{source}, row {number}"
        _check_size(place, len(str(record)))
        yield _row(place, record)


def _row(place: str, record: Any) -> Row:
    if not isinstance(record, dict):
        raise UserError(f'{place}: expected an object such as {{"prompt": ...}}, found {record!r:.60}.')
    return Row(place, dict(zip(_column_names(place, record), record.values(), strict=True)))


def _column_names(place: str, headers: Iterable[str]) -> list[str]:
    names = list(map(column_name, headers))
    seen = set()
    for name in filter(None, names):
        if name in seen:
            raise UserError(f"{place}: two columns are named {name!r}, letter case and spaces aside.")
        seen.add(name)
    return names


def _check_size(place: str, characters: int) -> None:
    if characters > MAX_ROW_CHARACTERS:
        raise UserError(f"{place}: the row is over the limit of {MAX_ROW_CHARACTERS:,} characters.")
