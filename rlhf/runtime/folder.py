"""A run's folder: who may use it, whether it holds this same job, and its logs. Only the main process has one."""

import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from rlhf.errors import UserError
from rlhf.runtime.checkpoints import saved_checkpoints
from rlhf.runtime.storage import FORMAT, json_line, read_record, write_text, writing

LOGS = ("metrics.jsonl", "samples.jsonl")
_OUTPUTS = (
    *LOGS,
    *("config.yaml", "model", "adapter", "checkpoints", "prompts_seen.json"),
    *("report.html", "report.json", "pairs.jsonl", "scores.jsonl"),
)


class RunFolder:
    """Holds the folder's lock from `open` to `close`. `identity` is whatever decides the job's results."""

    def __init__(self, path: Path, identity: Mapping[str, Any]) -> None:
        self.path, self._identity = path, json.loads(json.dumps(identity))
        self._lock = FileLock(path / ".lock", timeout=0)

    def open(self, *, replace: bool = False) -> Any:
        """Returns what was given to `finish`, if this job got that far before.

        With `replace`, another job's results are there to be overwritten.
        """
        with writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                self._lock.acquire()
            except Timeout:
                raise UserError(f"another run is using {self.path}") from None
        if not (self.path / "run.json").exists():
            if taken := [name for name in _OUTPUTS if (self.path / name).exists()]:
                raise UserError(f"{self.path} holds a {taken[0]} that no run of rlhf wrote: choose another --out")
            return None
        record = read_record(self.path / "run.json")
        if replace and record["identity"] != self._identity:
            return None
        if record["finished"] is not None or saved_checkpoints(self.path / "checkpoints"):
            self._refuse_another_job(record["identity"])
        return record["finished"]

    def _refuse_another_job(self, before: Mapping[str, Any]) -> None:
        names = ["command"] if before["command"] != self._identity["command"] else list(self._identity)
        changes = [
            f"\n  {name}: was {before[name]}, is now {self._identity[name]}"
            for name in names
            if name in before and before[name] != self._identity[name]
        ]
        if changes:
            raise UserError(f"{self.path} holds another job, so choose another --out or undo:{''.join(changes)}")

    def begin(self, settings: Mapping[str, Any]) -> None:
        self.finish(None)
        write_text(self.path / "config.yaml", yaml.safe_dump(dict(settings), sort_keys=False, allow_unicode=True))

    def finish(self, outcome: Any) -> None:
        record = {"format": FORMAT, "identity": self._identity, "finished": outcome}
        write_text(self.path / "run.json", json.dumps(record, indent=2))

    def close(self) -> None:
        self._lock.release()

    def log(self, name: str, records: Iterable[Mapping[str, Any]]) -> None:
        if text := "".join(map(json_line, records)):
            with writing(self.path / name), (self.path / name).open("a", encoding="utf-8") as file:
                file.write(text)

    def log_sizes(self) -> dict[str, int]:
        return {name: (self.path / name).stat().st_size for name in LOGS if (self.path / name).exists()}

    def rewind_logs(self, sizes: Mapping[str, int]) -> None:
        """Drops the lines written after a checkpoint, since their steps are about to run again."""
        for name, size in self.log_sizes().items():
            os.truncate(self.path / name, min(size, sizes.get(name, 0)))
