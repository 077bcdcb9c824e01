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

FORMAT = 1  # of run.json and checkpoints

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
    if version != FORMAT:
        raise UserError(f"{path} has format {version}, and this release reads format {FORMAT}: upgrade rlhf")
    return record


def fingerprint(name: str, *, with_code: bool) -> str:
    """Tells a changed model folder or reward file from an unchanged one. A Hub name stands for itself."""
    file, is_function, function = name.partition(".py:")
    if is_function and with_code and (source := Path(f"{file}.py")).is_file():
        return f"{function} in code {hashlib.sha256(source.read_bytes()).hexdigest()[:16]}"
    if not Path(name).is_dir():
        return name
    digest = hashlib.sha256()
    for weights in sorted([*Path(name).glob("*.safetensors"), *Path(name).glob("*model*.bin")]):
        size = weights.stat().st_size  # samples spread over the file catch any training
        with weights.open("rb") as handle:
            for offset in range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
                handle.seek(offset)
                digest.update(handle.read(_SAMPLE_BYTES))
    return f"weights {digest.hexdigest()[:16]}"
