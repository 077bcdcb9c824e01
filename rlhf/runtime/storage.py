"""Writes that either happen whole or leave what was there."""

import hashlib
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

_SAMPLES, _SAMPLE_BYTES = 256, 2**14


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns a full or read-only disk into a message."""
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise UserError(f"cannot write {path}: {getattr(error, 'strerror', None) or error}") from error


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a scratch path to make a file or a new folder at, which then takes the place of `path`."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with writing(path):
            remove(partial)
            path.parent.mkdir(parents=True, exist_ok=True)
            yield partial
            for file in filter(Path.is_file, [partial, *partial.rglob("*")]):
                flush(file)
            partial.replace(path)
    finally:
        remove(partial)


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yields a scratch folder, which then takes the place of a missing or empty one."""
    with replacing(path) as partial:
        partial.mkdir()
        yield partial


def flush(file: Path) -> None:
    with file.open("rb+") as handle:
        os.fsync(handle.fileno())


def digest(*files: Path) -> str:
    """Of the files' contents. Weights are only sampled, all over the file, which catches any training."""
    total = hashlib.sha256()
    for file in files:
        size = file.stat().st_size
        stride = max(size // _SAMPLES, _SAMPLE_BYTES) if file.suffix in (".safetensors", ".bin") else _SAMPLE_BYTES
        with file.open("rb") as handle:
            for offset in range(0, size, stride):
                handle.seek(offset)
                total.update(handle.read(_SAMPLE_BYTES))
    return total.hexdigest()[:16]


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


def checkpoint_name(step: int) -> str:
    return f"step-{step:08d}"


def saved_checkpoints(folder: Path) -> list[Path]:
    """Oldest first. A checkpoint gets its name only once it is whole."""
    return sorted(folder.glob("step-" + "[0-9]" * 8))


def read_lines(path: Path, size: int | None = None) -> Iterator[dict[str, Any]]:
    """The records in a log's first `size` bytes, up to a line that a kill left unfinished."""
    with path.open("rb") as file:
        for line in file:
            if not line.endswith(b"\n") or (size is not None and file.tell() > size):
                return
            yield json.loads(line)
