"""A branch takes its default settings from the run that it leaves."""

import json
from pathlib import Path
from typing import Any

from rlhf.config.files import read_config
from rlhf.errors import UserError
from rlhf.runtime.storage import saved_checkpoints


def run_folder(place: str | Path) -> Path:
    """The folder of a training run, given that, one of its checkpoints, or the folder of its recipe."""
    path = Path(place).expanduser().absolute()
    folder = path.parent.parent if path.parent.name == "checkpoints" else path
    if not (folder / "run.json").is_file():
        raise UserError(f"{place} is neither a run's folder nor a checkpoint in one")
    if job_of(folder) == "run" and not (folder / "rl" / "run.json").is_file():
        raise UserError(f"the recipe in {folder} has not reached RL: name the folder of one of its stages")
    return folder / "rl" if job_of(folder) == "run" else folder


def job_of(folder: Path) -> str:
    try:
        return json.loads((folder / "run.json").read_bytes())["identity"]["command"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"{folder / 'run.json'} is damaged, or is not this program's: {error}") from None


def saved_config(folder: Path) -> dict[str, Any]:
    """The settings that a run wrote, without those that tie it to its place."""
    path = max(folder.glob("config.new.yaml"), default=folder / "config.yaml")
    return {name: value for name, value in read_config(path).items() if name not in ("out", "from_checkpoint")}


def inherited(place: str | Path, job: str, out: Any) -> dict[str, Any]:
    """Once the branch in `out` has begun, it keeps its own settings, whatever becomes of the run that it left."""
    if isinstance(out, str | Path) and saved_checkpoints((own := Path(out).expanduser()) / "checkpoints"):
        return saved_config(own) if job_of(own) == job else {}
    if (other := job_of(folder := run_folder(place))) != job:
        raise UserError(f"{folder} is a run of {other}, so {job} cannot branch from it: pass its model/ as --model")
    return saved_config(folder)
