"""Whether a reward model can be trusted: accuracy, calibration, length bias and its worst mistakes."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Console, ConsoleOptions, RenderResult
from scipy import special, stats

from rlhf.errors import UserError
from rlhf.evaluation import output, terminal
from rlhf.evaluation.charts import COLOURS, GREY, Chart, Series, chart
from rlhf.evaluation.estimates import Array, Estimate, ratio, share
from rlhf.evaluation.table import Row, cell
from rlhf.evaluation.wins import outcome

ABOVE_BASELINES = "better than chance and than length alone"
ONLY_LENGTH = "not shown to beat length alone"
ONLY_CHANCE = "not shown to beat chance"

CONFIDENCE_EDGES = (0.6, 0.7, 0.8, 0.9)
LENGTH_BINS = 8
MISTAKES_SHOWN = 5
MAX_OVERCONFIDENCE = 0.05


@dataclass(frozen=True)
class ScoredPair:
    """A held-out preference. Scores are Bradley-Terry logits: P(chosen) = sigmoid(their difference)."""

    group: int  # which prompt
    prompt: str
    chosen: str
    rejected: str
    chosen_score: float
    rejected_score: float
    chosen_tokens: int
    rejected_tokens: int


@dataclass(frozen=True)
class CalibrationBin:
    confidence: float  # the mean probability given to the answer that the model prefers
    accuracy: Estimate
    pairs: int


@dataclass(frozen=True)
class LengthBin:
    tokens: float
    score: float
    answers: int


@dataclass(frozen=True)
class RewardReport:
    """The names are those of report.json."""

    accuracy: Estimate
    longer_wins: Estimate  # the accuracy of always picking the longer answer
    beats_length: Estimate  # above a half where the model is right more often than the better length rule
    accuracy_chosen_longer: Estimate
    accuracy_chosen_shorter: Estimate
    prefers_longer: Estimate
    length_correlation: float
    loss: float
    confidence: float
    calibration_error: float
    pairs: int
    prompts: int
    unscored: int
    calibration: list[CalibrationBin]
    score_by_length: list[LengthBin]
    mistakes: list[ScoredPair]
    notes: Mapping[str, str]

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
            f"It ranks {self.accuracy:.1%} of the held-out pairs as their labels do. Always picking the "
            f"{'longer' if longer >= 0.5 else 'shorter'} answer gets {max(longer, 1 - longer):.1%}."
        ]
        if self.accuracy.high < 0.5:
            reasons.append("That is worse than chance. Check that chosen and rejected are not swapped.")
        if self.prefers_longer.low > max(0.5, self.longer_wins.high):
            reasons.append("It favours long answers more than the labels do, so RL is likely to pad replies.")
        if self.prefers_longer.high < min(0.5, self.longer_wins.low):
            reasons.append(
                "It favours short answers more than the labels do, so RL is likely to cut replies."
            )
        if self.confidence > self.accuracy.high + MAX_OVERCONFIDENCE:
            reasons.append(f"It is overconfident: on average it is {self.confidence:.0%} sure of its pick.")
        if self.unscored:
            reasons.append(f"Pairs left out for want of a finite score: {self.unscored}.")
        return reasons

    def to_json(self) -> dict[str, Any]:
        return output.plain({"format": 1, "verdict": self.verdict, "reasons": self.reasons, **vars(self)})

    def write(self, folder: Path) -> None:
        """Write report.html and report.json."""
        page = output.render("reward.html", report=self, rows=self._rows(), charts=self._charts())
        output.write(folder, page, self.to_json())

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        yield terminal.table(
            [f"{self.pairs:,} held-out pairs"], [row for row in self._rows() if row.headline]
        )
        yield terminal.conclusion(f"Reward model: {self.verdict}", self.tone, self.reasons)

    def _rows(self) -> list[Row]:
        def row(
            label: str, meaning: str, figure: Estimate | float, spec: str = ".1%", headline: bool = False
        ) -> Row:
            return Row(label, meaning, [cell(figure, spec)], headline)

        return [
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

    def _charts(self) -> list[Chart]:
        accuracy = [each.accuracy for each in self.calibration]
        observed = Series(
            [each.confidence for each in self.calibration],
            [each.value for each in accuracy],
            COLOURS[0],
            "dots",
            ([each.low for each in accuracy], [each.high for each in accuracy]),
        )
        bins = self.score_by_length
        return [
            chart(
                "Accuracy against confidence",
                "A calibrated model follows the dashed line. Points below it are overconfident.",
                "probability given to the preferred answer",
                [Series([0.5, 1], [0.5, 1], GREY, "dashed"), observed],
            ),
            chart(
                "Mean score against length",
                "Level, unless the labels favour a length. RL will follow any slope here.",
                "tokens in the answer",
                [Series([each.tokens for each in bins], [each.score for each in bins], COLOURS[0], "dots")],
            ),
        ]


def assess_reward_model(pairs: Sequence[ScoredPair], notes: Mapping[str, str]) -> RewardReport:
    """Assess scores on held-out pairs. Every pair counts once, and intervals resample whole prompts."""
    scored = [pair for pair in pairs if math.isfinite(pair.chosen_score - pair.rejected_score)]
    if not scored:
        raise UserError(
            f"None of the {len(pairs)} held-out pairs has finite scores, so there is nothing to assess."
        )
    prompts, groups = np.unique([pair.group for pair in scored], return_inverse=True)
    margins = np.array([pair.chosen_score - pair.rejected_score for pair in scored], dtype=float)
    extra_tokens = np.array([pair.chosen_tokens - pair.rejected_tokens for pair in scored], dtype=float)
    correct, longer, confidence = outcome(margins), outcome(extra_tokens), special.expit(np.abs(margins))

    def rate(outcomes: Array, where: Any = slice(None)) -> Estimate:
        counts = np.bincount(groups[where]).astype(float)
        return share(ratio(np.bincount(groups[where], outcomes[where]).astype(float), counts), counts)

    bins = np.digitize(confidence, CONFIDENCE_EDGES)
    calibration = [
        CalibrationBin(float(confidence[inside].mean()), rate(correct, inside), int(inside.sum()))
        for inside in (bins == index for index in np.unique(bins))
    ]
    length_rule = longer if longer.mean() >= 0.5 else 1 - longer
    tokens, scores = _distinct_answers(scored)
    varied = np.ptp(tokens) > 0 and np.ptp(scores) > 0
    return RewardReport(
        accuracy=rate(correct),
        longer_wins=rate(longer),
        beats_length=rate((1 + correct - length_rule) / 2),
        accuracy_chosen_longer=rate(correct, extra_tokens > 0),
        accuracy_chosen_shorter=rate(correct, extra_tokens < 0),
        prefers_longer=rate(outcome(margins * extra_tokens)),
        length_correlation=float(stats.spearmanr(tokens, scores).statistic) if varied else math.nan,
        loss=float(-special.log_expit(margins).mean()),
        confidence=float(confidence.mean()),
        calibration_error=sum(b.pairs * abs(b.confidence - b.accuracy.value) for b in calibration)
        / len(scored),
        pairs=len(scored),
        prompts=len(prompts),
        unscored=len(pairs) - len(scored),
        calibration=calibration,
        score_by_length=_length_bins(tokens, scores),
        mistakes=[scored[index] for index in np.argsort(margins)[:MISTAKES_SHOWN] if margins[index] < 0],
        notes=dict(notes),
    )


def _distinct_answers(pairs: Sequence[ScoredPair]) -> Array:
    """[2, answers]: tokens and score. An answer ranked among several is in many pairs, and counts once."""
    chosen = {(pair.group, pair.chosen, pair.chosen_tokens): pair.chosen_score for pair in pairs}
    rejected = {(pair.group, pair.rejected, pair.rejected_tokens): pair.rejected_score for pair in pairs}
    return np.array([(key[2], score) for key, score in (chosen | rejected).items()], dtype=float).T


def _length_bins(tokens: Array, scores: Array) -> list[LengthBin]:
    bins = np.digitize(tokens, np.quantile(tokens, np.arange(1, LENGTH_BINS) / LENGTH_BINS))
    return [
        LengthBin(float(tokens[inside].mean()), float(scores[inside].mean()), int(inside.sum()))
        for inside in (bins == index for index in np.unique(bins))
    ]
