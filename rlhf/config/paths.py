"""Settings that may name a local file."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rlhf.config.commands import COMMANDS
from rlhf.config.fields import PATHS, Mark, marked
from rlhf.config.schema import STAGES

MODELS = {name for command in COMMANDS.values() for name in marked(command.settings, Mark.MODEL)}
_LOCATIONS = {
    spelling
    for command in COMMANDS.values()
    for name in marked(command.settings, *PATHS)
    for spelling in (name, command.settings.model_fields[name].alias)
}


def map_locations(values: dict[str, Any], change: Callable[[str], str]) -> dict[str, Any]:
    """Applies `change` to each file or model name, in sections too. `file.py:function` keeps its function."""

    def visit(name: str, value: Any) -> Any:
        if isinstance(value, dict):
            return map_locations(value, change) if name in STAGES else value
        if isinstance(value, list | tuple) and not (value and isinstance(value[0], dict)):  # or it holds rows
            return [visit(name, item) for item in value]
        if name not in _LOCATIONS or not isinstance(value, str | Path):
            return value
        file, separator, function = str(value).partition(".py:")
        return change(f"{file}.py") + f":{function}" if separator else change(file)

    return {name: visit(name, value) for name, value in values.items()}


def locations(values: dict[str, Any]) -> list[str]:
    """Every file or model name in the settings."""
    found: list[str] = []

    def note(location: str) -> str:
        found.append(location)
        return location

    map_locations(values, note)
    return found


def relocate(values: dict[str, Any], base: Path) -> dict[str, Any]:
    """Makes absolute whatever exists relative to `base`. The rest may be Hub names."""

    def absolute(location: str) -> str:
        folder, colon, subset = location.rpartition(":")
        # Path.exists raises on text that is too long to be a name.
        if location and os.path.exists(path := base / Path(location).expanduser()):  # noqa: PTH110
            return str(path.resolve())
        if folder and os.path.isfile(base / Path(folder).expanduser() / "README.md"):  # noqa: PTH113
            return f"{absolute(folder)}{colon}{subset}"  # a data set's folder, whose card names its subsets
        return location

    return map_locations(values, absolute)
