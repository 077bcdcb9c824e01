"""What `rlhf sample` says of its completions: their rewards and lengths, and whether RL could learn from them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from rich.console import Console, ConsoleOptions, RenderResult
from rich.text import Text

from rlhf.evaluation import output, terminal
from rlhf.evaluation.table import TableRow, cell
from rlhf.runtime.passages import COUNTS

Record = Mapping[str, Any]


@dataclass(frozen=True)
class Spread:
    """One number over all completions that have it."""

    mean: float
    deviation: float
    min: float
    max: float
    missing: int  # completions without it
    varied_groups: int  # in which it is not the same for all

    @classmethod
    def of(cls, groups: Sequence[Sequence[Record]], name: str) -> Self:
        known = [[value for record in group if _is_finite(value := record.get(name))] for group in groups]
        values = [value for group in known for value in group]
        array = np.array(values or [math.nan], dtype=float)
        missing, varied = sum(map(len, groups)) - len(values), sum(len(set(group)) > 1 for group in known)
        return cls(float(array.mean()), float(array.std()), float(array.min()), float(array.max()), missing, varied)


@dataclass(frozen=True)
class Summary:
    prompts: int
    completions: int
    reward: Spread
    parts: Mapping[str, Spread]
    length: Spread
    counts: Mapping[str, Spread]  # turns and tool calls
    cut_off: float  # the share of completions

    @property
    def groups_with_signal(self) -> int | None:
        """None where there is nothing to compare: no reward, or one completion a prompt."""
        return self.reward.varied_groups if self._is_scored and self.completions > self.prompts else None

    @property
    def _is_scored(self) -> bool:
        return self.reward.missing < self.completions

    def to_json(self) -> dict[str, Any]:
        figures = {**vars(self), "unscored": self.reward.missing, "groups_with_signal": self.groups_with_signal}
        return output.plain(figures | {"reward": self.reward if self._is_scored else None})

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        spreads = {"reward": self.reward} if self._is_scored else {}
        spreads |= {f"reward/{name}": spread for name, spread in self.parts.items()}
        rows = [_row(name, spread, ".3f", spread.missing) for name, spread in spreads.items()]
        rows.append(_row("length, tokens", self.length, ".1f"))
        rows += [_row(COUNTS[name], spread, ".2f") for name, spread in self.counts.items()]
        yield terminal.table(["mean", "deviation", "min", "max", *(["unscored"] if spreads else [])], rows)
        yield Text()
        yield from map(terminal.text, self._remarks())

    def _remarks(self) -> list[str]:
        cut_off = f"{self.cut_off:.0%} were cut off at the token limit" if self.cut_off else "None was cut off"
        remarks = [f"Completions: {self.completions:,}. Prompts: {self.prompts:,}. {cut_off}."]
        if not self._is_scored:
            return [*remarks, "No completion has a reward."]
        if (signal := self.groups_with_signal) is None:
            remarks.append("To see how many groups would give a signal, take several completions a prompt.")
        else:
            remarks.append(f"{signal:,} of {self.prompts:,} groups would give a signal: their rewards differ.")
        for name, spread in {"The reward": self.reward, **{f"reward/{k}": v for k, v in self.parts.items()}}.items():
            if spread.min == spread.max and self.completions - spread.missing > 1:
                remarks.append(f"{name} is {spread.min:g} for every completion, so it would teach nothing.")
        return remarks


def summarise(groups: Sequence[Sequence[Record]]) -> Summary:
    """From each prompt's records, as `Episode.record` makes them or as they are read back from JSON."""
    records = [record for group in groups for record in group]
    names = dict.fromkeys(name for record in records for name in record)
    # Outside episodes with turns, a column named like a count is the data's own.
    has_turns = any(not isinstance(record["completion"], str) for record in records)
    return Summary(
        prompts=len(groups),
        completions=len(records),
        reward=Spread.of(groups, "reward"),
        parts={name.removeprefix("reward/"): Spread.of(groups, name) for name in names if name.startswith("reward/")},
        length=Spread.of(groups, "tokens"),
        counts={name: Spread.of(groups, name) for name in COUNTS if has_turns and name in names},
        cut_off=sum(not record["stopped"] for record in records) / max(len(records), 1),
    )


def _row(label: str, spread: Spread, spec: str, unscored: int | None = None) -> TableRow:
    cells = [cell(value, spec) for value in (spread.mean, spread.deviation, spread.min, spread.max)]
    return TableRow(label, "", cells if unscored is None else [*cells, cell(unscored, ",")])


def _is_finite(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)
