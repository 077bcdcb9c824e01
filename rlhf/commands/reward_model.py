"""`rlhf reward`: training a reward model on preferences."""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path

import torch

from rlhf import data
from rlhf.commands.examples import kept, train_and_held_out
from rlhf.commands.models import load_reward_model, stage_records
from rlhf.commands.supervised import Fit, fit, free_memory, summarise
from rlhf.config.schema import RewardSettings
from rlhf.evaluation import ScoredPair, assess_reward_model
from rlhf.evaluation.reward_report import ONLY_CHANCE
from rlhf.models import Compute, RewardModel
from rlhf.models.policy import action_count
from rlhf.models.reward_model import Calibration
from rlhf.runs.lineage import labellers
from rlhf.runs.result import Summary
from rlhf.runs.run import Run
from rlhf.runtime.storage import write_text, writing
from rlhf.train.offline import PairwiseLoss, divided, model_scores
from rlhf.train.order import shuffled

Comparisons = Sequence[data.EncodedComparison]

_CALIBRATION_ANSWERS = 128


def reward(run: Run[RewardSettings]) -> Summary:
    settings = run.settings
    fitted, train = _train(run)
    free_memory()

    def assess() -> list[ScoredPair]:
        model = calibrated(run.staging / "model", train, settings.seed, run.compute)
        return [
            pair
            for group, (item, scores) in enumerate(zip(fitted.held_out, _logits(model, fitted.held_out), strict=True))
            for pair in scored_pairs(group, item.comparison, scores.tolist(), [*map(action_count, item.transcripts)])
        ]

    figures, verdict = {}, ONLY_CHANCE
    if pairs := run.on_main(assess):
        notes = {"model": settings.model, **run.notes}
        run.write_report(report := assess_reward_model(pairs, notes, held_out=not fitted.lineage.unrecorded))
        figures, verdict = {"accuracy": float(report.accuracy.value)}, report.verdict
    summary = summarise(run, fitted, figures, f"it was {verdict}" if verdict == ONLY_CHANCE else None)
    labelled_by = tuple(name for source in settings.data for name in labellers(str(source)))
    stage_records(run, replace(fitted.lineage, verdict=verdict, labelled_by=labelled_by), summary)
    return summary


def _train(run: Run[RewardSettings]) -> tuple[Fit[data.EncodedComparison], Comparisons]:
    settings = run.settings
    model = load_reward_model(run)
    train, held_out = train_and_held_out(run, lambda rows: kept(run, rows, encode(model, settings, rows), "pairs"))
    train = divided(train, settings.batch_size)
    fitted = fit(run, model, PairwiseLoss(model_scores(model), model.backbone, run.cluster), train, held_out)

    def write() -> None:
        with writing(run.out / "model"):
            save(model, run.staging / "model", train)

    run.on_main(write)
    return fitted, train


def encode(model: RewardModel, settings: RewardSettings, rows: data.Data) -> data.Encoded[data.EncodedComparison]:
    longest = settings.longest(model.backbone.context)
    return model.renderer.encode_comparisons(rows.comparisons(), longest, purpose="reward")


def save(model: RewardModel, folder: Path, train: Comparisons, dtype: torch.dtype | None = None) -> None:
    model.save(folder, Calibration(), {each.ids[-1] for item in train for each in item.transcripts}, dtype)


def calibrated(folder: Path, train: Comparisons, seed: int, compute: Compute) -> RewardModel:
    """Loads a saved model, and notes in its config the mean and deviation of its scores on some training answers."""
    count = math.ceil(_CALIBRATION_ANSWERS * len(train) / sum(len(item.transcripts) for item in train))
    model = RewardModel.load(str(folder), compute)
    logits = torch.cat(_logits(model, [train[index] for index in shuffled(len(train), seed, 0)[:count]]))
    calibration = Calibration(logits.mean().item(), logits.std().item() or 1.0)
    config = json.loads((folder / "config.json").read_bytes()) | {"rlhf_calibration": asdict(calibration)}
    write_text(folder / "config.json", json.dumps(config, indent=2) + "\n")
    return model


def _logits(model: RewardModel, items: Comparisons) -> list[torch.Tensor]:
    """[answers] for each comparison."""
    if not items:
        return []
    logits = model.logits([each.ids for item in items for each in item.transcripts])[:, 0]
    return list(logits.split([len(item.transcripts) for item in items]))


def scored_pairs(
    group: int, comparison: data.Comparison, scores: Sequence[float], lengths: Sequence[int]
) -> Iterator[ScoredPair]:
    """The pairs of one comparison for the reward-model report, from a score and a length for each answer."""
    texts = [data.text_of(answer) for answer in comparison.answers]
    for pair in comparison.pairs:
        sides = [values[side] for values in (texts, scores, lengths) for side in (pair.chosen, pair.rejected)]
        yield ScoredPair(group, data.text_of(comparison.prompt.content), *sides)  # type: ignore[arg-type]
