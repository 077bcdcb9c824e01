"""The scores that an endpoint has given, so that none is paid for twice."""

import hashlib
import json
import math
from contextlib import suppress
from pathlib import Path
from typing import Any

from rlhf.runtime.storage import json_line, writing


def key_of(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:32]


class Cache:
    """Each score is appended to `file` as it arrives. The file holds hashes and numbers, and no text."""

    def __init__(self, file: Path | None) -> None:
        self._file = file
        self.scores: dict[str, float] = {}
        stored = file.read_bytes() if file and file.is_file() else b""
        self._opening = "\n" if stored and not stored.endswith(b"\n") else ""
        for line in stored.splitlines():
            with suppress(ValueError, KeyError, TypeError):  # a line that a kill tore is asked for again
                row = json.loads(line)
                self.scores[row["request"]] = math.nan if row["score"] is None else float(row["score"])

    def add(self, key: str, score: float) -> None:
        self.scores[key] = score
        if self._file:
            with writing(self._file):
                self._file.parent.mkdir(parents=True, exist_ok=True)  # another machine has no run folder
                with self._file.open("a", encoding="utf-8") as handle:
                    handle.write(self._opening + json_line({"request": key, "score": score}))
            self._opening = ""
