"""The before-and-after report: models against their reference on held-out prompts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rich.console import Console, ConsoleOptions, RenderResult

from rlhf.errors import UserError
from rlhf.evaluation import output, plots, terminal
from rlhf.evaluation.best_of import BestOfN, best_of_n
from rlhf.evaluation.candidates import Candidate
from rlhf.evaluation.charts import palette
from rlhf.evaluation.curves import training_curves
from rlhf.evaluation.examples import Examples, pick_examples
from rlhf.evaluation.history import History
from rlhf.evaluation.measures import Contrast, Profile, against, measure
from rlhf.evaluation.table import figures
from rlhf.evaluation.verdict import NOT_HELD_OUT, Finding, Verdict, decide


@dataclass(frozen=True)
class Assessment:
    """What the report says of one model."""

    candidate: Candidate
    contrast: Contrast
    verdict: Verdict
    examples: Examples

    def to_json(self) -> dict[str, Any]:
        contrast, by_judge = self.contrast, self.contrast.by_judge
        return output.plain(
            {
                "verdict": self.verdict.label,
                "worse": self.verdict.worse,
                "reasons": self.verdict.reasons,
                "flags": [finding.check for finding in self.verdict.findings if finding.weight == "gaming"],
                "win_rate": contrast.decisive.win_rate,
                "win_rate_by": contrast.scorer,
                "length_controlled_win_rate": contrast.decisive.controlled,
                "length_overlap": contrast.decisive.overlap,
                "reward_win_rate": contrast.by_reward.win_rate,
                "reward_gain": contrast.by_reward.gain,
                "judge_gain": by_judge.gain if by_judge else None,
                **vars(contrast.model),
                "examples": self.examples,
            }
        )


@dataclass(frozen=True)
class Report:
    prompts: int
    reference: Candidate
    baseline: Profile  # the reference's figures
    assessments: Sequence[Assessment]
    best_of_n: Sequence[BestOfN]
    notes: Mapping[str, str]
    held_out: bool  # the prompts are known to be

    def to_json(self) -> dict[str, Any]:
        """The first model's figures at the top level, then the reference's and every model's."""
        models = [assessment.to_json() for assessment in self.assessments]
        return {
            "format": 1,
            **{key: value for key, value in models[0].items() if key != "examples"},
            "prompts": self.prompts,
            "held_out": self.held_out,
            "reference": output.plain(self.baseline),
            "models": models,
            "best_of_n": output.plain(self.best_of_n),
            "notes": output.plain(self.notes),
        }

    def write(self, folder: Path) -> None:
        """Write report.html and report.json."""
        contrasts = [assessment.contrast for assessment in self.assessments]
        models = [assessment.candidate for assessment in self.assessments]
        colours = palette(len(models))
        page = output.render(
            "report.html",
            report=self,
            rows=figures(contrasts),
            colours=colours,
            tradeoffs=plots.tradeoffs(self.reference, models, contrasts, self.best_of_n),
            curves=training_curves([History.of(model.history) for model in models], colours),
        )
        output.write(folder, page, self.to_json())

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        names = [assessment.candidate.name for assessment in self.assessments]
        rows = [row for row in figures([assessment.contrast for assessment in self.assessments]) if row.headline]
        yield terminal.table(["reference", *names], rows)
        for name, assessment in zip(names, self.assessments, strict=True):
            verdict = assessment.verdict
            yield terminal.conclusion(f"{name}: {verdict.headline}", verdict.tone, verdict.reasons)


def compare(
    prompts: Sequence[str],
    reference: Candidate,
    models: Sequence[Candidate],
    notes: Mapping[str, str],
    known: Sequence[Finding] = (),
) -> Report:
    """Compare each model with the reference. `notes` say where the figures came from, and `known` is as in `decide`."""
    if not prompts or not models:
        raise UserError("An evaluation needs at least one prompt and one model.")
    for candidate in (reference, *models):
        counts = {len(group) for group in candidate.samples}
        if len(candidate.samples) != len(prompts) or len(counts) != 1 or 0 in counts:
            raise ValueError(f"{candidate.name} needs equally many samples for each of {len(prompts)} prompts")
    baseline, *measured = measure(prompts, [reference, *models])
    assessments = []
    for model in measured:
        contrast = against(model, baseline)
        examples = pick_examples(prompts, reference, model.candidate, judged=contrast.by_judge is not None)
        assessments.append(Assessment(model.candidate, contrast, decide(contrast, len(prompts), known), examples))
    curve = best_of_n(reference.rewards, reference.judgements)
    held_out = all(finding.check != NOT_HELD_OUT for finding in known)
    return Report(len(prompts), reference, baseline.profile, assessments, curve, dict(notes), held_out)
