"""The report on live or finished runs: their curves side by side, and why one does not learn."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from rich.console import Console, ConsoleOptions, RenderResult

from rlhf.evaluation import output, terminal
from rlhf.evaluation.charts import palette
from rlhf.evaluation.curves import training_curves
from rlhf.evaluation.diagnosis import Diagnosis, diagnose
from rlhf.evaluation.run_log import TRAINING, RunLog
from rlhf.evaluation.table import Cell, TableRow
from rlhf.runtime.console import figures, sample_heading, sample_lines
from rlhf.runtime.passages import abridge

_CHARACTERS_A_SETTING = 300
_MOST_COLUMNS = 4  # in the terminal


@dataclass(frozen=True)
class DiagnosedRun:
    log: RunLog
    diagnosis: Diagnosis
    colour: str

    @property
    def latest(self) -> list[str]:
        """The recent means of what the terminal shows during a run, and the last validation check."""
        history = self.log.history
        names = [name for name in history.columns if len(history[name])]
        recent = figures({name: history.lately(name) for name in names})
        checked = figures({name[5:]: history[name][-1] for name in names if name.startswith("eval_")})
        lines = {"Lately": recent, "Last validation": checked}
        return [f"{label}: {', '.join(shown)}" for label, shown in lines.items() if shown]


@dataclass(frozen=True)
class RunReport:
    runs: Sequence[DiagnosedRun]

    @property
    def sections(self) -> dict[str, list[DiagnosedRun]]:
        """Only runs of one kind share charts: SFT's loss and RL's have nothing in common."""
        kinds = {title: [run for run in self.runs if run.log.job == job] for job, title in TRAINING.items()}
        return {title: runs for title, runs in kinds.items() if runs}

    def page(self) -> str:
        sections = []
        for title, runs in self.sections.items():
            curves = training_curves([run.log.history for run in runs], [run.colour for run in runs])
            # Neighbours with one step and prompt are a group, under that prompt.
            samples = [
                (run, [list(group) for _, group in groupby(run.log.samples, lambda s: (s.get("step"), s["prompt"]))])
                for run in runs
                if run.log.samples
            ]
            sections.append((title, runs, differences(runs), curves, samples))
        return output.render("runs.html", runs=self.runs, sections=sections)

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        for runs in self.sections.values():
            if (rows := differences(runs)) and len(runs) <= _MOST_COLUMNS:
                yield terminal.text("")
                yield terminal.table([run.log.name for run in runs], rows)
            for run in runs:
                found = run.diagnosis
                reasons = [f"{'Problem' if s.is_problem else 'Note'}: {s.evidence} {s.advice}" for s in found.symptoms]
                headline = f"{run.log.name}: {found.headline} ({run.log.status})"
                yield terminal.conclusion(headline, found.tone, [found.summary, *run.latest, *reasons])
        if len(self.runs) == 1 and (samples := self.runs[0].log.samples):
            yield terminal.text("\n".join([f"Lately, {sample_heading(samples[-1])}", *sample_lines(samples[-1])]))


def report_on(logs: Sequence[RunLog]) -> RunReport:
    colours = {job: iter(palette(len(logs))) for job in TRAINING}
    return RunReport([DiagnosedRun(log, diagnose(log), next(colours[log.job])) for log in logs])


def differences(runs: Sequence[DiagnosedRun]) -> list[TableRow]:
    """A row for each setting whose value is not the same in all runs. A dash marks a run that lacks the setting."""
    settings = [run.log.settings for run in runs]
    rows = []
    for name in dict.fromkeys(name for each in settings for name in each if name != "out"):
        values = [each.get(name) for each in settings]
        if any(value != values[0] for value in values):
            cells = [Cell(_shown(each[name]) if name in each else "–") for each in settings]
            rows.append(TableRow(str(name), "", cells))
    return rows


def _shown(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(_shown, value)) or "none"
    text = value if isinstance(value, str) else "none" if value is None else json.dumps(value, default=str)
    return abridge(text, _CHARACTERS_A_SETTING)
