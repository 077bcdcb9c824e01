"""What the run folder around a model tells of it: its training curves, and the prompts that it has seen."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from rlhf.data import prompt_hash
from rlhf.runtime.storage import write_text

_SEEN = "prompts_seen.json"


def _beside(model: str, name: str) -> str:
    path = Path(model).parent / name
    return path.read_text(encoding="utf-8") if Path(model).name in ("model", "adapter") and path.is_file() else ""


def seen_prompts(model: str) -> set[int]:
    """Hashes of the prompts that this model, or one that it descends from, was trained or chosen on."""
    return set(json.loads(_beside(model, _SEEN) or "[]"))


def record_seen(out: Path, parent_model: str, items: Iterable[object]) -> None:
    write_text(out / _SEEN, json.dumps(sorted(seen_prompts(parent_model) | set(map(prompt_hash, items)))))


def history(model: str) -> list[dict[str, Any]]:
    return [json.loads(line) for line in _beside(model, "metrics.jsonl").splitlines()]
