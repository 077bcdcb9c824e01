"""Reads what a run has logged so far. It takes no lock, so the run may be writing at the same moment."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import yaml

from rlhf.errors import UserError
from rlhf.evaluation.history import History
from rlhf.runtime.passages import passages
from rlhf.runtime.storage import read_record

TRAINING = {"sft": "SFT", "reward": "Reward model", "dpo": "DPO", "rl": "RL"}
"""The jobs that log metrics, by their names in run.json and as stages of `rlhf run`."""

_SAMPLES = 4
_BLOCK_BYTES = 2**20


@dataclass(frozen=True)
class RunLog:
    name: str
    job: str  # a key of TRAINING
    settings: Mapping[str, Any]
    history: History
    samples: Sequence[Mapping[str, Any]] = ()  # the last lines of samples.jsonl
    finished: bool = False
    written: datetime | None = None  # when the last step was logged

    @property
    def step(self) -> int:
        return int(self.history["step"].max(initial=0))

    @property
    def status(self) -> str:
        if self.finished:
            return f"finished at step {self.step:,}"
        total = f" of {steps:,}" if isinstance(steps := self.settings.get("steps"), int) else ""
        return f"at step {self.step:,}{total}" + (f", logged {self.written:%Y-%m-%d %H:%M}" if self.written else "")


def read_runs(places: Sequence[str]) -> list[RunLog]:
    """A folder of `rlhf run` gives a run for each training stage that has begun."""
    found: dict[Path, Path] = {}
    for folder in map(Path, places):
        if (job := _job(folder)) == "run":
            stages = [folder / stage for stage in TRAINING if (folder / stage / "run.json").is_file()]
            if not stages:
                raise UserError(f"no training stage of {folder} has begun")
        elif job in TRAINING:
            stages = [folder]
        else:
            raise UserError(f"{folder} holds a run of rlhf {job}, which trains nothing and so has no curves")
        found |= {stage.resolve(): stage for stage in stages}
    # A name is what is left of a path without the folders that all share.
    shared = os.path.commonpath([str(path.resolve().parent) for path in (*map(Path, places), *found)])
    return [_read(folder, path.relative_to(shared).as_posix()) for path, folder in found.items()]


def _job(folder: Path) -> str:
    with _reading(folder / "run.json"):
        if not folder.is_dir():
            raise UserError(f"{folder} is not a folder: give what was a training command's --out")
        if not (folder / "run.json").is_file():
            inside = sorted(str(record.parent) for record in folder.glob("*/run.json"))
            hint = f". Runs inside it: {' '.join(inside[:10])}{' …' * (len(inside) > 10)}" if inside else ""
            raise UserError(f"{folder} holds no run, as it has no run.json{hint}")
        return str(read_record(folder / "run.json")["identity"]["command"])


def _read(folder: Path, name: str) -> RunLog:
    record, log = read_record(folder / "run.json"), folder / "metrics.jsonl"
    finished = record.get("finished") is not None and not record.get("running")
    written, history, samples, settings = None, History({}), [], {}
    with _reading(log):
        written, history = datetime.fromtimestamp(log.stat().st_mtime), _history(log.read_bytes())
    with _reading(folder / "samples.jsonl") as path:
        samples = _last_lines(path)
        for sample in samples:  # what cannot be shown is refused here, by its file's name
            passages(sample["prompt"]), passages(sample["completion"])
    for config in ("config.yaml", "config.new.yaml"):  # the second is written if the user has edited the first
        with _reading(folder / config) as path:
            settings = dict(yaml.safe_load(path.read_bytes()))
    return RunLog(name, _job(folder), settings, history, samples, finished, written)


@contextmanager
def _reading(path: Path) -> Iterator[Path]:
    """A file that is not there is passed over: a run makes its logs at its first step."""
    try:
        yield path
    except FileNotFoundError:
        pass
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror or error}") from None
    except (ValueError, KeyError, TypeError, AttributeError, yaml.YAMLError) as error:
        raise UserError(f"{path} is damaged, or is not this program's: {error}") from None


def _history(log: bytes) -> History:
    import pyarrow as pa  # several times as fast as the json module on a long log, and only this needs it
    import pyarrow.json

    if not (whole_lines := log[: log.rfind(b"\n") + 1]).strip():
        return History({})
    table = pa.json.read_json(pa.BufferReader(whole_lines))
    numeric = [field.name for field in table.schema if field.type in (pa.float64(), pa.int64(), pa.null())]
    if "step" not in numeric:
        raise ValueError("its lines have no step")
    floats = table.select(numeric).cast(pa.schema(dict.fromkeys(numeric, pa.float64())), safe=False)
    (batch,) = floats.combine_chunks().to_batches()  # by way of a tensor, since a column's to_numpy imports pandas
    return History(dict(zip(numeric, batch.to_tensor(null_to_nan=True, row_major=False).to_numpy().T, strict=True)))


def _last_lines(path: Path) -> list[Any]:
    """Read from the end, since the file may hold gigabytes."""
    with path.open("rb") as file:
        start, tail = file.seek(0, os.SEEK_END), b""
        while start and tail.count(b"\n") <= _SAMPLES:
            end, start = start, file.seek(max(0, start - _BLOCK_BYTES))
            tail = file.read(end - start) + tail
    return [json.loads(line) for line in tail.split(b"\n")[:-1][-_SAMPLES:] if line.strip()]
