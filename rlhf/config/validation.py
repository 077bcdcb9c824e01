"""Values to checked settings, with short messages, and settings back to plain values."""

import difflib
import inspect
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from rlhf.algorithms import spelled_out
from rlhf.config.paths import relocate
from rlhf.config.schema import Settings
from rlhf.errors import UserError

S = TypeVar("S", bound=Settings)

# Every release has saved these, and they are seldom all typed by hand.
_ALWAYS_SAVED = {"learning_rate", "schedule", "lora_rank", "max_grad_norm", "held_out", "format", "keep_checkpoints"}


def validate(schema: type[S], values: dict[str, Any], prefix: str = "") -> S:
    """Local paths become absolute, so that the saved settings work from any folder."""
    try:
        return schema.model_validate(relocate(values, Path.cwd()))
    except ValidationError as error:
        problems: dict[str, str] = {}
        for problem in sorted(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden"):
            name = str(problem["loc"][0]).strip()
            if problem["type"] == "extra_forbidden":
                close = difflib.get_close_matches(name, schema.model_fields, n=1)
                message = f"unknown setting {prefix}{name}" + (f" (did you mean {close[0]}?)" if close else "")
            elif problem["type"] == "missing":
                message = f"missing setting {prefix}{name} (--{prefix}{name.replace('_', '-')})"
            else:
                message = f"{prefix}{name} is {problem['input']!r}: {problem['msg'][0].lower()}{problem['msg'][1:]}"
            problems.setdefault(name, message)
        raise UserError("; ".join(problems.values())) from None


def overridden(schema: type[Settings], file: dict[str, Any], flags: dict[str, Any]) -> dict[str, Any]:
    """The file under the flags. A saved config spells out what its algorithm and rank imply, which flags may undo."""
    if isinstance(file.get("rl"), dict):
        raise UserError("the config has a section for each stage, so it is one for `rlhf run`")
    if other := spelled_out(file):
        raise UserError(
            f"the config's algorithm is {file['algorithm']}, but its settings from estimator on are all {other}'s "
            "and would override it: delete them"
        )
    before, after = schema.implied(file), schema.implied(file | flags)
    implied = [name for name in before if file.keys() >= _ALWAYS_SAVED and file.get(name, ...) == before[name]]
    stale = {name for name in implied if before[name] != after[name]}
    if flags.keys() & {"steps", "epochs"}:  # two ways to say one thing
        stale |= {"steps", "epochs"}
    return {name: value for name, value in file.items() if name not in stale} | flags


def plain(settings: Settings) -> dict[str, Any]:
    """Values that YAML can hold, without the settings that do not apply."""
    values = {name: _plain(value) for name, value in settings if name not in settings.idle()}
    return values | ({"algorithm": preset} if (preset := spelled_out(values)) else {})


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if not callable(value):
        return value
    named = value if hasattr(value, "__qualname__") else type(value)
    file = inspect.getfile(named) if inspect.isfunction(named) else ""
    installed = "site-packages" in file or not Path(file).is_file()
    return f"{named.__module__ if installed else Path(file).absolute()}:{named.__qualname__}"
