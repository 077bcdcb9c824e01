"""Writes that either happen whole or leave what was there."""

import json
import math
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from rlhf.errors import UserError

FORMAT = 2  # of run.json and checkpoints


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns a full or read-only disk into a message."""
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise UserError(f"cannot write {path}: {getattr(error, 'strerror', None) or error}") from error


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a scratch path to make a file or folder at, which then takes the place of `path`."""
    partial, old = (path.with_name(f".{path.name}.{suffix}") for suffix in ("partial", "old"))
    try:
        with writing(path):
            remove(partial)
            remove(old)
            path.parent.mkdir(parents=True, exist_ok=True)
            yield partial
            for file in filter(Path.is_file, [partial, *partial.rglob("*")]):
                with file.open("rb+") as handle:
                    os.fsync(handle.fileno())
            if path.is_dir():
                path.rename(old)
            partial.replace(path)
            remove(old)
    finally:
        remove(partial)


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    elif path.exists():
        path.unlink()


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")


def json_line(record: Mapping[str, Any]) -> str:
    """Strict JSON: a number that is not finite becomes null."""
    finite = {key: None if isinstance(v, float) and not math.isfinite(v) else v for key, v in record.items()}
    return json.dumps(finite, ensure_ascii=False, default=str) + "\n"


def read_record(path: Path) -> dict[str, Any]:
    """A JSON file of ours, checked for its format version."""
    try:
        record = json.loads(path.read_text(encoding="utf-8"))
        version = record["format"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} is damaged, or is not this program's: {error}") from None
    if version not in range(1, FORMAT + 1):
        raise UserError(f"{path} has format {version}, and this release reads formats 1 to {FORMAT}: upgrade rlhf")
    return record
