"""A report's two files: a page on which any text stays text, and strict JSON."""

import json
import math
from collections.abc import Mapping
from dataclasses import is_dataclass, replace
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from rlhf.evaluation.estimates import Estimate
from rlhf.evaluation.table import cell
from rlhf.printable import printable
from rlhf.runtime.passages import Passage, abridge, excerpt, passages

MAX_CHARACTERS_SHOWN = 4000
MAX_PASSAGES_SHOWN = 40


def plain(value: Any) -> Any:
    """The value in JSON's types, with null for whatever was not measured."""
    if isinstance(value, Estimate) and not value:
        return None
    if is_dataclass(value):
        return plain(vars(value))
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, np.generic):
        return plain(value.item())
    return None if isinstance(value, float) and not math.isfinite(value) else value


def render(template: str, **context: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("rlhf.evaluation"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(cell=cell, passages=_passages)
    return printable(environment.get_template(template).render(context))


def write(folder: Path, page: str, figures: Mapping[str, Any]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "report.html").write_text(page, encoding="utf-8")
    (folder / "report.json").write_text(json.dumps(figures, indent=2, allow_nan=False) + "\n", encoding="utf-8")


def _passages(content: Any) -> list[Passage]:
    """The passages of a long episode share the room of four."""
    shown = excerpt(passages(content), MAX_PASSAGES_SHOWN)
    limit = MAX_CHARACTERS_SHOWN * 4 // max(4, len(shown))
    return [replace(passage, text=abridge(passage.text, limit)) for passage in shown]
