"""Values to checked settings, with short messages, and settings back to plain values."""

import difflib
import inspect
import textwrap
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from rlhf.algorithms import spelled_out
from rlhf.config import branch, trl_names
from rlhf.config.commands import COMMANDS, Command
from rlhf.config.fields import Mark, marked
from rlhf.config.paths import relocate
from rlhf.config.settings import Settings, idle, implied
from rlhf.errors import UserError

S = TypeVar("S", bound=Settings)

# Every release has saved these, and they are seldom all typed by hand.
_ALWAYS_SAVED = {"split", "columns", "seed", "precision", "micro_batch_tokens", "trust_remote_code"}
_LONGEST_SHOWN = 80  # characters of a bad value


def resolve(command: Command, file: dict[str, Any], flags: dict[str, Any]) -> Any:
    """A command's checked settings: flags over the config file, over the run that it branches from."""
    kind = command.settings
    file, flags = by_name(kind, file), by_name(kind, flags)
    origin = (file | flags).get("from_checkpoint")
    if isinstance(origin, str | Path) and "from_checkpoint" in kind.model_fields and not _is_saved(file):
        file, flags = branch.inherited(origin, command.job), overridden(kind, file, flags)
        if command.name == command.algorithm and file.get("algorithm") in COMMANDS:
            flags = {"algorithm": command.algorithm} | flags
    named = {"algorithm": command.algorithm} if command.algorithm else {}
    settings: Any = validate(kind, overridden(kind, named | file, flags))
    if command.name == command.algorithm and settings.algorithm in COMMANDS.keys() - {command.name}:
        raise UserError(f"the command is {command.name}, but the setting algorithm is {settings.algorithm}")
    return settings


def by_name(kind: type[Settings], values: dict[str, Any]) -> dict[str, Any]:
    """Takes `from` to `from_checkpoint`, and likewise for other flags that differ from their settings' names."""
    names = {field.alias: name for name, field in kind.model_fields.items() if field.alias}
    return {names.get(name, name): value for name, value in values.items()}


def validate(kind: type[S], values: dict[str, Any], prefix: str = "") -> S:
    """Local paths become absolute, so that the saved settings work from any folder."""
    try:
        return kind.model_validate(relocate(values, Path.cwd()))
    except ValidationError as error:
        problems: dict[str, str] = {}
        for problem in sorted(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden"):
            name = str(problem["loc"][0]).strip()
            if problem["type"] == "extra_forbidden":
                message = f"unknown setting {prefix}{name}{_hint(name, kind)}"
            elif problem["type"] == "missing":
                message = f"missing setting {prefix}{name} (--{prefix}{name.replace('_', '-')})"
            else:
                shown = textwrap.shorten(repr(problem["input"]), _LONGEST_SHOWN, placeholder="...")
                message = f"{prefix}{name} is {shown}: {problem['msg'][0].lower()}{problem['msg'][1:]}"
                message += " (see greedy)" * (name == "temperature" and "greedy" in kind.model_fields)
            problems.setdefault(name, message)
        raise UserError("; ".join(problems.values())) from None


def _hint(name: str, kind: type[Settings]) -> str:
    if hint := trl_names.hint(name, kind.model_fields):
        return f" ({hint})"
    close = difflib.get_close_matches(name, kind.model_fields, n=1)
    return f" (did you mean {close[0]}?)" if close else ""


def overridden(kind: type[Settings], file: dict[str, Any], flags: dict[str, Any]) -> dict[str, Any]:
    """The file under the flags. A saved config spells out what its algorithm and rank imply, which flags may undo."""
    if isinstance(file.get("rl"), dict):
        raise UserError("the config has a section for each stage, so it is one for `rlhf run`")
    if other := spelled_out(file):
        raise UserError(
            f"the config's algorithm is {file['algorithm']}, but it spells out all of {other}'s settings (estimator, "
            "ratio and the like), which would override that: delete them"
        )
    before, after = implied(kind, file), implied(kind, file | flags)
    saved = file if _is_saved(file) else {}
    stale = {name for name in before if saved.get(name, ...) == before[name] != after[name]}
    if flags.keys() & (lengths := {*marked(kind, Mark.LENGTH)}):  # steps and epochs are two ways to say one thing
        stale |= lengths
    return {name: value for name, value in file.items() if name not in stale} | flags


def _is_saved(file: dict[str, Any]) -> bool:
    return file.keys() >= _ALWAYS_SAVED


def plain(settings: Settings) -> dict[str, Any]:
    """Values that YAML can hold, without the settings that do not apply."""
    left_out = idle(settings)
    values = {name: plain_value(value) for name, value in settings if name not in left_out}
    return values | ({"algorithm": preset} if (preset := spelled_out(values)) else {})


def plain_value(value: Any) -> Any:
    if isinstance(value, list):
        return [plain_value(item) for item in value]
    if not callable(value):
        return value if isinstance(value, str | int | float | dict | None) else str(value)  # rows in memory
    named = value if hasattr(value, "__qualname__") else type(value)
    file = inspect.getfile(named) if inspect.isfunction(named) else ""
    installed = "site-packages" in file or not Path(file).is_file()
    return f"{named.__module__ if installed else Path(file).absolute()}:{named.__qualname__}"
