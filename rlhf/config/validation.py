"""Values to checked settings, with short messages, and settings back to plain values."""

import difflib
import inspect
import textwrap
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from rlhf.algorithms import PRESETS, spelled_out
from rlhf.config import branch, trl_names
from rlhf.config.commands import COMMANDS, Command
from rlhf.config.fields import Mark, marked
from rlhf.config.paths import relocate
from rlhf.config.schema import COMPANIONS
from rlhf.config.settings import IdleSetting, Settings, idle, implied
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
        flags = overridden(kind, file, flags)
        file = _inherited(command, origin, flags)
        if _replaces_algorithm(command, file.get("algorithm")):
            flags = {"algorithm": command.algorithm} | flags
    file = ({"algorithm": command.algorithm} if command.algorithm else {}) | file
    settings = _without_idle(kind, file, flags)
    if command.name == command.algorithm and settings.algorithm in COMMANDS.keys() - {command.name}:
        raise UserError(f"the command is {command.name}, but the setting algorithm is {settings.algorithm}")
    return settings


def _inherited(command: Command, origin: str | Path, flags: dict[str, Any]) -> dict[str, Any]:
    """A branch's default settings. Those that describe a reward or data stay behind if it names another."""
    saved = branch.inherited(origin, command.job, flags.get("out"))
    for first, *others in COMPANIONS:
        if first in flags.keys() & command.settings.model_fields and _spelled(
            command.settings, first, flags[first]
        ) != saved.get(first):
            saved = {name: value for name, value in saved.items() if name not in others}
    return saved


def _spelled(kind: type[Settings], name: str, value: Any) -> Any:
    """One setting as a run would save it."""
    field = kind.model_fields[name]
    with suppress(ValidationError):  # which is reported with any others
        value = TypeAdapter(field.rebuild_annotation()).validate_python(relocate({name: value}, Path.cwd())[name])
    return plain_value(value)


def _replaces_algorithm(command: Command, saved: str | None) -> bool:
    """`rlhf grpo` and `ppo` go on with a variant of theirs, such as dapo or a2c, and replace any other."""
    if command.name != command.algorithm or saved not in PRESETS:
        return False
    is_variant = saved not in COMMANDS and PRESETS[saved].needs_critic == PRESETS[command.name].needs_critic
    return command.name == "rloo" or not is_variant


def _without_idle(kind: type[Settings], file: dict[str, Any], flags: dict[str, Any]) -> Any:
    """A saved setting that had its effect, and loses it to the flags, is dropped. Any other idle one is refused."""
    try:
        return validate(kind, overridden(kind, file, flags))
    except IdleSetting as error:
        if error.name in flags or not _is_saved(file):
            raise
        validate(kind, {"out": "."} | file)
        return _without_idle(kind, {name: value for name, value in file.items() if name != error.name}, flags)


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
    close = difflib.get_close_matches(name, kind.model_fields, n=1, cutoff=0.7)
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
