"""What a command gives back."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from rlhf.runtime.storage import read_lines

Summary = dict[str, Any]
"""A job's closing figures."""


@dataclass(frozen=True)
class Result:
    """A finished job: its folder, and its closing figures."""

    out: Path
    summary: Mapping[str, Any]

    @property
    def model(self) -> Path:
        """The exported model of a training command."""
        return self.out / "model"

    @cached_property
    def history(self) -> list[dict[str, Any]]:
        """The metrics of each step of training, from the first."""
        return self._lines("metrics.jsonl")

    @cached_property
    def completions(self) -> list[dict[str, Any]]:
        """All those of `sample` or `evaluate`, and some of each step of RL."""
        return self._lines("completions.jsonl") or self._lines("samples.jsonl")

    def _lines(self, name: str) -> list[dict[str, Any]]:
        return [*read_lines(self.out / name)] if (self.out / name).exists() else []


def what_was_exported(summary: Mapping[str, Any]) -> str:
    if "exported_step" not in summary:
        return ""
    why = f" ({summary['exported_because']})" if "exported_because" in summary else ""
    why += f", where a callback ended a run of {summary['steps_planned']}" if "steps_planned" in summary else ""
    return f"exported step {summary['exported_step']} of {summary['steps']}{why}; "
