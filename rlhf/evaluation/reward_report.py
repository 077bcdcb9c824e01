"""The reward-model report: whether the model can be trusted as a reward."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rich.console import Console, ConsoleOptions, RenderResult

from rlhf.evaluation import output, terminal
from rlhf.evaluation.charts import COLOURS, GREY, Chart, Series, chart, estimates
from rlhf.evaluation.estimates import Estimate
from rlhf.evaluation.reward_measures import RewardFigures, ScoredPair, measure_pairs
from rlhf.evaluation.table import TableRow, cell

ABOVE_BASELINES = "beats chance and length alone"
ONLY_LENGTH = "not shown to beat length alone"
ONLY_CHANCE = "not shown to beat chance"

MAX_OVERCONFIDENCE = 0.05


@dataclass(frozen=True)
class RewardReport(RewardFigures):
    """The figures, with what to make of them."""

    notes: Mapping[str, str]
    length_unit: str
    held_out: bool  # the model is known not to have trained on these pairs

    @property
    def unit(self) -> str:
        return "held-out pairs" if self.held_out else "pairs"

    @property
    def verdict(self) -> str:
        if self.accuracy.low <= 0.5:
            return ONLY_CHANCE
        return ABOVE_BASELINES if self.beats_length.low > 0.5 else ONLY_LENGTH

    @property
    def tone(self) -> str:
        return "good" if self.verdict == ABOVE_BASELINES else "bad" if self.accuracy.high < 0.5 else "unsure"

    @property
    def reasons(self) -> list[str]:
        longer = self.longer_wins.value
        reasons = [
            f"It ranks {self.accuracy:.1%} of the {self.unit} as their labels do. Always picking the "
            f"{'longer' if longer >= 0.5 else 'shorter'} answer gets {max(longer, 1 - longer):.1%}."
        ]
        if self.accuracy.high < 0.5:
            reasons.append("That is worse than chance. Check that chosen and rejected are not swapped.")
        if self.prefers_longer.low > max(0.5, self.longer_wins.high):
            reasons.append("It favours long answers more than the labels do, so RL is likely to pad completions.")
        if self.prefers_longer.high < min(0.5, self.longer_wins.low):
            reasons.append("It favours short answers more than the labels do, so RL is likely to cut completions.")
        if self.confidence > self.accuracy.high + MAX_OVERCONFIDENCE:
            reasons.append(f"It is overconfident: on average it is {self.confidence:.0%} sure of its pick.")
        if not self.held_out:
            reasons.append("Nothing records whether it was trained on these pairs.")
        if self.unscored:
            reasons.append(f"Pairs left out for want of a finite score: {self.unscored}.")
        return reasons

    def to_json(self) -> dict[str, Any]:
        return output.plain({"format": 1, "verdict": self.verdict, "reasons": self.reasons, **vars(self)})

    def write(self, folder: Path) -> None:
        """Write report.html and report.json."""
        page = output.render("reward.html", report=self, rows=self._rows(), charts=[*self._charts()])
        output.write(folder, page, self.to_json())

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        yield terminal.table([f"{self.pairs:,} {self.unit}"], [row for row in self._rows() if row.headline])
        yield terminal.conclusion(f"Reward model: {self.verdict}", self.tone, self.reasons)

    def _rows(self) -> list[TableRow]:
        def row(
            label: str, meaning: str, figure: Estimate | float, spec: str = ".1%", headline: bool = False
        ) -> TableRow:
            return TableRow(label, meaning, [cell(figure, spec)], headline)

        rows = [
            row("Accuracy", "Ties count half; 50% is chance", self.accuracy, headline=True),
            row("Longer answer wins", "In the labels", self.longer_wins, headline=True),
            row(
                "Model prefers the longer",
                "Should be near the labels' share",
                self.prefers_longer,
                headline=True,
            ),
            row("Accuracy, chosen is longer", "Where length helps", self.accuracy_chosen_longer),
            row("Accuracy, chosen is shorter", "Where length misleads", self.accuracy_chosen_shorter),
            row("Score against length", "Rank correlation, from −1 to 1", self.length_correlation, ".2f"),
            row(
                "Calibration error",
                "Mean gap from confidence to accuracy",
                self.calibration_error,
                headline=True,
            ),
            row("Loss", "Bradley-Terry; a constant model has 0.693", self.loss, ".3f"),
        ]
        return rows if self.calibration else rows[:-2]

    def _charts(self) -> Iterator[Chart]:
        if self.calibration:
            accuracy = estimates([(each.confidence, each.accuracy) for each in self.calibration], COLOURS[0])
            yield chart(
                "Accuracy against confidence",
                "A calibrated model follows the dashed line. Points below it are overconfident.",
                "probability given to the preferred answer",
                [Series([0.5, 1], [0.5, 1], GREY, "dashed"), accuracy],
            )
        yield chart(
            "Mean score against length",
            "Level, unless the labels favour a length. RL is likely to follow a slope here.",
            f"{self.length_unit} in the answer",
            [estimates([(each.tokens, each.score) for each in self.score_by_length], COLOURS[0])],
        )


def assess_reward_model(
    pairs: Sequence[ScoredPair],
    notes: Mapping[str, str],
    *,
    held_out: bool = True,
    log_odds: bool = True,
    length_unit: str = "tokens",
) -> RewardReport:
    """`notes` say where the scores came from. Scores that are not `log_odds` claim no confidence to check."""
    figures = measure_pairs(pairs)
    if not log_odds:
        figures = replace(figures, loss=math.nan, confidence=math.nan, calibration_error=math.nan, calibration=[])
    return RewardReport(**vars(figures), notes=dict(notes), length_unit=length_unit, held_out=held_out)
