"""Text, numbers, lists and labels, from values that a file may have typed as something else. All raise ValueError."""

import ast
import json
import math
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from rlhf.data.tables import Struct, column_name

GOOD_LABELS = ("true", "1", "yes", "y", "good", "desirable", "accepted", "chosen", "correct", "thumbs_up", "👍")
BAD_LABELS = (
    *("false", "0", "-1", "no", "n", "bad", "undesirable", "rejected"),
    *("incorrect", "wrong", "thumbs_down", "👎"),
)
# A string or the end of another value, and the space between it and a next value where a comma would be.
_VALUE_END = re.compile(r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|[\d.}\]])(\s++(?=['"{\[\d-]))?""")


def is_empty(value: Any) -> bool:
    return value != value or value in (None, "", [])  # pandas writes NaN for an empty cell


def parse_text(value: Any) -> str:
    if isinstance(value, str):
        if not value.isascii():
            value.encode()  # half an emoji, which JSON allows, would crash the tokenizer much later
        return value
    if value is None or value != value:
        return ""
    if isinstance(value, list | dict | bytes):
        raise ValueError(f"expected text, found {value!r:.60}")
    return str(value)


def parse_label(value: Any) -> str:
    """1, "1" and 1.0 are the same label."""
    return "_".join(parse_text(value).lower().split()).removesuffix(".0")


def parse_number(value: Any) -> float | None:
    """A finite number, or None for an empty cell."""
    if not parse_text(value).strip():
        return None
    try:
        if math.isfinite(float(value)):
            return float(value)
    except (ValueError, TypeError, OverflowError):
        pass
    raise ValueError(f"expected a number such as 4 or 0.5, found {value!r:.60}")


def parse_nested(value: Any) -> Any:
    """A list or an object, which a cell may spell in JSON or, as pandas writes it, in Python."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        for parse in (json.loads, _parse_python):
            try:
                value = parse(value.strip())
                break
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                continue
    if not isinstance(value, list | dict):
        raise ValueError(f"expected a list or an object in JSON, found {value!r:.60}")
    return value


def _parse_python(text: str) -> Any:
    """numpy prints a list without commas, and Python would join the strings of `['a' 'b']` into one."""
    return ast.literal_eval(_VALUE_END.sub(lambda found: found[1] + "," * bool(found[2]), text))


def parse_list(value: Any) -> list[Any]:
    if not isinstance(items := parse_nested(value), list):
        raise ValueError(f"expected a list, found {value!r:.60}")
    return items


def nested_fields(name: str, value: Any) -> Iterator[tuple[str, str, Any]]:
    """What an object holds at any depth: each name, such as `metadata.label`, its last key as spelled, its value."""
    if isinstance(value, str) and value.startswith("{"):
        with suppress(ValueError):
            value = parse_nested(value)
    for key, part in value.items() if isinstance(value, dict) else ():
        path = f"{name}.{column_name(str(key))}"
        yield from nested_fields(path, part) if isinstance(part, dict) else [(path, str(key), part)]


def map_text(value: Any, change: Callable[[str], str]) -> Any:
    """A copy with every text in it changed, and without the nulls that Arrow added."""
    if isinstance(value, dict):
        kept = ((key, part) for key, part in value.items() if part is not None or not isinstance(value, Struct))
        return {map_text(key, change): map_text(part, change) for key, part in kept}
    if isinstance(value, list):
        return [map_text(part, change) for part in value]
    return change(value) if isinstance(value, str) else value
