"""One file becomes a table.

Text formats are parsed by the standard library, since Arrow's type inference would turn the answer
"007" into 7 and "None" into a missing value, and would lose the line numbers.
"""

import gzip
import json
import re
import zlib
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

from rlhf.data.spreadsheets import is_spreadsheet, read_spreadsheet
from rlhf.data.tables import MAX_ROW_CHARACTERS, Struct, Table, check_size, column_name, numbered, table_of
from rlhf.errors import UserError

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt", ".parquet")
_JSON_OPENING = re.compile(r'\s*\[?\s*\{\s*"[^"]*"\s*:')
_MESSAGE_LIST = re.compile(r'\[\s*\{\s*"(role|from|content)"')


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_file(path: Path, known: Collection[str]) -> Table:
    """`known` are column names, by which a table's header is found."""
    suffix = suffix_of(path)
    if suffix not in SUFFIXES:
        raise UserError(f"Cannot read {path}: save it as one of {', '.join(SUFFIXES)}, gzipped or not.")
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rb") if suffix == ".parquet" else opener(path, "rt", encoding="utf-8-sig") as file:
            return (
                _read_parquet(str(path), file) if suffix == ".parquet" else _read_text(str(path), file, suffix, known)
            )
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it again with the UTF-8 encoding.") from None
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"Cannot read {path}: {error}") from None


def _read_text(source: str, file: IO[str], suffix: str, known: Collection[str]) -> Table:
    opening = file.read(MAX_ROW_CHARACTERS).lstrip()
    file.seek(0)
    lines = _lines(source, file)
    if suffix in (".csv", ".tsv"):
        return read_spreadsheet(source, list(lines), known, tabs=suffix == ".tsv")
    if suffix == ".txt" and not _JSON_OPENING.match(opening):
        texts = list(lines)
        if is_spreadsheet(texts, known):
            return read_spreadsheet(source, texts, known, tabs=True)
        return table_of(source, ((f"{source}, line {n}", {"text": line.rstrip("\n")}) for n, line in _filled(texts)))
    if _is_one_document(opening, suffix):
        return _read_document(source, _parse_json(source, file.read(), 1))
    return table_of(
        source, ((f"{source}, line {n}", _parse_json(source, line.rstrip(), n)) for n, line in _filled(lines))
    )


def _lines(source: str, file: IO[str]) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
        check_size(f"{source}, line {number}", len(line))
        yield line


def _filled(lines: Iterable[str]) -> Iterator[tuple[int, str]]:
    return ((number, line) for number, line in enumerate(lines, 1) if not line.isspace())


def _is_one_document(opening: str, suffix: str) -> bool:
    """JSON Lines is often saved as .json (`datasets` does so), and an array as .jsonl."""
    first, _, rest = opening.partition("\n")
    if first.rstrip().endswith(("}", "]")) and rest.lstrip().startswith(("{", "[")):
        return False
    return bool(first) if suffix == ".json" else first.startswith("[") and not _MESSAGE_LIST.match(first)


def _read_document(source: str, document: Any) -> Table:
    unused: tuple[str, ...] = ()
    if isinstance(document, dict):
        for key in ("data", "rows", "examples", "train"):
            if isinstance(document.get(key), list):
                document, unused = document[key], tuple(f"the key {other}" for other in document if other != key)
                break
    records = document if isinstance(document, list) else [document]
    return replace(table_of(source, numbered(source, records)), unused=unused)


def _parse_json(source: str, text: str, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        place = f"{source}, line {first_line + error.lineno - 1}"
        raise UserError(f"{place}: not valid JSON at character {error.colno} ({error.msg}).") from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"{source}, line {first_line}: not usable JSON ({error}).") from None


def _read_parquet(source: str, file: IO[bytes]) -> Table:
    import pyarrow.parquet

    try:
        parquet = pyarrow.parquet.ParquetFile(file)
        card = json.loads((parquet.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
        classes = class_names(card.get("info", {}).get("features", {}))
        return replace(read_arrow(source, parquet.iter_batches(batch_size=1024)), classes=classes)
    except pyarrow.ArrowException as error:
        raise UserError(f"Cannot read {source}: {error}") from None


def read_arrow(source: str, batches: Iterable[Any]) -> Table:
    """`datasets` stores values of mixed types, such as messages with differing keys, as JSON text."""
    import pyarrow

    def decoded(value: Any, kind: Any) -> Any:
        if value is not None and isinstance(kind, pyarrow.JsonType):
            return json.loads(value)
        if isinstance(value, dict):
            return Struct({name: decoded(part, kind.field(name).type) for name, part in value.items()})
        if isinstance(value, list) and hasattr(kind, "value_type"):
            return [decoded(part, kind.value_type) for part in value]
        return value

    records = (decoded(record, batch.schema) for batch in batches for record in batch.to_pylist())
    return table_of(source, numbered(source, records))


def class_names(features: dict[str, Any]) -> dict[str, list[str]]:
    """From features as `datasets` writes them down."""
    return {
        column_name(name): feature["names"]
        for name, feature in features.items()
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
    }
