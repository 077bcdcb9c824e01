"""Settings that may name a local file."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

_LOCATIONS = {"model", "reference", "data", "sft_data", "text", "reward", "judge", "chat_template"}


def map_locations(values: dict[str, Any], change: Callable[[str], str]) -> dict[str, Any]:
    """Applies `change` to each file or model name, in sections too. `file.py:function` keeps its function."""

    def visit(name: str, value: Any) -> Any:
        if isinstance(value, dict):
            return value if name == "columns" else map_locations(value, change)
        if isinstance(value, list | tuple):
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
        path = base / Path(location).expanduser()
        # Path.exists raises on text that is too long to be a name.
        return str(path.resolve()) if location and os.path.exists(path) else location  # noqa: PTH110

    return map_locations(values, absolute)
