"""A run's folder: who may use it, whether it holds this same job, and its files. Only the main process has one."""

import datetime
import json
import os
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from rlhf.errors import UserError
from rlhf.runtime import migrations
from rlhf.runtime.ownership import Ledger, files_under, first_line, log_stamp
from rlhf.runtime.signals import held
from rlhf.runtime.storage import (
    FORMAT,
    digest,
    flush,
    json_line,
    read_record,
    remove,
    saved_checkpoints,
    write_text,
    writing,
)

LOGS = ("metrics.jsonl", "samples.jsonl", "completions.jsonl")  # these grow as a job runs
Identity = dict[str, Any]


def _new_id() -> str:
    return uuid.uuid4().hex[:12]


@dataclass
class Record:
    """What run.json holds."""

    identity: Identity  # whatever decides the job's results
    finished: dict[str, Any] | None = None  # the extent and summary of the result that lies in the folder
    running: bool = False  # work was begun and not finished, be it more work on a finished job
    chained: bool = False  # a stage of `rlhf run`
    run_id: str = field(default_factory=_new_id)  # for trackers
    date: str = field(default_factory=lambda: datetime.date.today().isoformat())  # for templates that print it
    logged_step: int = 0  # the furthest step that was logged before a restart
    files: dict[str, list[str]] = field(default_factory=dict)
    format: int = FORMAT
    first_format: int = FORMAT  # that the job was begun in, whose defaults it keeps


def read_run(folder: Path) -> Record | None:
    if not (path := folder / "run.json").exists():
        return None
    stored = read_record(path)
    try:
        return Record(**(migrations.run_record(stored, folder) if stored["format"] == 1 else stored))
    except (TypeError, KeyError) as error:
        raise UserError(f"{path} is damaged, or is not this program's: {error}") from None


class RunFolder:
    """Results are made under `staging`, and take their places together in `finish`.

    `outputs` are the files and folders that the job writes, with the one that the user is after first. `changes`
    lists how the job differs from a stored one.
    """

    def __init__(
        self, path: Path, identity: Identity, outputs: Sequence[str], changes: Callable[[Record], list[str]]
    ) -> None:
        self.path, self.staging = path, path / ".rlhf-staging"
        self._identity, self._outputs, self._changes = identity, outputs, changes
        self.record = Record(identity)
        self._lock = FileLock(path / ".rlhf-lock", timeout=0)
        self._growing: set[str] = set()

    @property
    def ledger(self) -> Ledger:
        return Ledger(self.path, self.record.files)

    def read(self, *, replace: bool = False) -> None:
        """Refuses a folder with another job's work in it. With `replace`, an earlier chain's result gives way."""
        stored, saved = read_run(self.path), saved_checkpoints(self.path / "checkpoints")
        if stored is None and saved:
            raise UserError(f"{self.path} holds checkpoints without their run.json: choose another --out")
        self.record = stored or Record(self._identity)
        if stored and (changes := self._changes(stored)):
            has_work = stored.finished is not None or saved or self._outputs[0] in self.log_sizes()
            if has_work and not (replace and stored.chained):
                listed = "".join(f"\n  {change}" for change in changes)
                raise UserError(f"{self.path} holds another job, so choose another --out or undo:{listed}")
            self.record = Record(self._identity, files=stored.files)

    def holds(self, extent: Any) -> bool:
        """Whether the job was finished to this extent, and its product is still there."""
        product = self.ledger.under(self._outputs[0])
        there = bool(product) and all((self.path / name).exists() for name in product if not name.endswith(".md"))
        return there and (self.record.finished or {}).get("extent") == extent

    def check_outputs(self) -> None:
        for name in (*self._outputs, "config.yaml"):
            self.ledger.check(name)

    def lock(self) -> None:
        """Until `close`. Read the folder again afterwards, since another run may have just left it."""
        with writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                self._lock.acquire()
            except Timeout:
                raise UserError(f"another run is using {self.path}") from None
            remove(self.staging)

    def close(self) -> None:
        if self._lock.is_locked:
            with suppress(UserError, OSError):  # on a full disk, the logs stay known by their first lines
                remove(self.staging)
                self._seal_logs()
            self._lock.release(force=True)

    def begin(self, settings: Mapping[str, Any], *, chained: bool = False) -> list[str]:
        """An earlier result stays, with its summary, until the new one is there. Returns notices for the user."""
        record = self.record
        record.identity, record.running, record.chained = self._identity, True, chained or record.chained
        self.save_record()
        with suppress(OSError, yaml.YAMLError):
            if yaml.safe_load((self.path / "config.yaml").read_bytes()) == settings:
                return []
        text = yaml.safe_dump(dict(settings), sort_keys=False, allow_unicode=True)
        write_text(self.staging / "config.yaml", text)
        return self._publish(self._staged())

    def finish(self, extent: Any, summary: Mapping[str, Any]) -> list[str]:
        """Puts what was staged in the place of the earlier result. Returns notices for the user."""
        staged, ledger = self._staged(), self.ledger
        earlier = {name for output in self._outputs if output not in LOGS for name in ledger.under(output)}
        with held():
            self.record.finished = None  # a kill from here on would leave parts of two results
            notices = self._publish(staged)
            for name in earlier - set(staged.values()):
                if ledger.is_free(name):
                    with writing(self.path / name):
                        remove(self.path / name)
                    del ledger.stamps[name]
            self.record.finished, self.record.running = {"extent": extent, "summary": dict(summary)}, False
            self.save_record()
        product = files_under(self.path / self._outputs[0])
        if kept := [file.name for file in product if file.relative_to(self.path).as_posix() not in ledger.stamps]:
            notices.append(f"your {', '.join(kept)} in {self._outputs[0]}/ stayed, and may be of the earlier model")
        return notices

    def _staged(self) -> dict[str, str]:
        """The place of each staged file."""
        names = (file.relative_to(self.staging).as_posix() for file in files_under(self.staging))
        return {name: self.ledger.place_for(name) for name in names}

    def _publish(self, staged: Mapping[str, str]) -> list[str]:
        stamps = self.record.files
        with writing(self.path):
            for name, place in staged.items():
                flush(self.staging / name)
                before = [digest(self.path / place)] if (self.path / place).exists() else []
                stamps[place] = [*before, digest(self.staging / name)]
            self.save_record()
            for name, place in staged.items():
                (self.path / place).parent.mkdir(parents=True, exist_ok=True)
                (self.staging / name).replace(self.path / place)
                stamps[place] = stamps[place][-1:]
            remove(self.staging)
        return [f"your edits to {name} stayed, and the new one is {at}" for name, at in staged.items() if at != name]

    def save_record(self) -> None:
        self.record.format = FORMAT
        write_text(self.path / "run.json", json.dumps(asdict(self.record), indent=2))

    def log(self, name: str, records: Iterable[Mapping[str, Any]]) -> None:
        if lines := [*map(json_line, records)]:
            path = self.path / name
            with writing(path):
                if name not in self._growing:
                    self._let_grow(name, lines[0].encode())
                with path.open("a", encoding="utf-8") as file:
                    file.write("".join(lines))

    def log_sizes(self) -> dict[str, int]:
        logs = (self.path / name for name in LOGS if name in self._outputs)
        return {log.name: log.stat().st_size for log in logs if log.exists()}

    def rewind_logs(self, sizes: Mapping[str, int], same_run: bool) -> None:
        """Drops the lines written after a checkpoint, since their steps are about to run again.

        Trackers already have those steps if this is the `same_run`, and otherwise get a new run.
        """
        if not same_run:
            self.record.run_id, self.record.logged_step = _new_id(), 0
        with writing(self.path):
            for name, size in self.log_sizes().items():
                if name == "metrics.jsonl" and same_run:
                    steps = (self.path / name).read_bytes().count(b"\n")
                    self.record.logged_step = max(self.record.logged_step, steps)
                if sizes.get(name):
                    self._let_grow(name, b"")
                    os.truncate(self.path / name, min(size, sizes[name]))
                else:
                    (self.path / self.ledger.place_for(name)).unlink()

    def replace_result(self, sizes: Mapping[str, int]) -> None:
        """For a job whose result is a log. That is cut to its size, so the result that it was is gone."""
        if self.record.finished:
            self.record.finished = None
            self.save_record()
        self.rewind_logs(sizes, same_run=False)

    def _let_grow(self, name: str, line: bytes) -> None:
        path = self.path / self.ledger.place_for(name)
        # The second stamp is that of an empty file, which a kill may leave.
        self.record.files[name] = [log_stamp((path.exists() and first_line(path)) or line), log_stamp(b"")]
        self.save_record()
        self._growing.add(name)

    def _seal_logs(self) -> None:
        """From now on, any change to a log is the user's."""
        if logs := [name for name in self._growing if (self.path / name).exists() and self.ledger.is_free(name)]:
            self.record.files |= {name: [digest(self.path / name)] for name in logs}
            self.save_record()
        self._growing.clear()
