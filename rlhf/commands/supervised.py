"""`rlhf sft`, `rlhf reward` and `rlhf dpo`: three objectives on the one supervised loop."""

import gc
import json
import math
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any, Literal, TypeVar

import torch
from torch import nn

from rlhf import data
from rlhf.commands.cut_replies import open_comparisons, open_demonstrations
from rlhf.commands.lineage import Lineage, labellers
from rlhf.commands.seen import unseen
from rlhf.commands.stage import count_units
from rlhf.commands.training import TrainingStage
from rlhf.config.schema import DPOSettings, RewardSettings, SFTSettings, Supervised
from rlhf.data.turns import text_of
from rlhf.distributed.cluster import Cluster
from rlhf.evaluation import ScoredPair, assess_reward_model
from rlhf.evaluation.reward_report import ONLY_CHANCE
from rlhf.models import Policy, RewardModel
from rlhf.models.policy import action_count
from rlhf.models.reward_model import Calibration
from rlhf.runtime.storage import write_text, writing
from rlhf.train import offline
from rlhf.train.order import shuffled
from rlhf.train.supervised import Objective, SupervisedLoop, steps_per_epoch
from rlhf.train.update import total

S = TypeVar("S", bound=Supervised)

_MOST_HELD_OUT = 1000  # rows or prompts in the closing measurement
_ROWS_TO_COMPARE = 128  # of those, the ones that the starting model is measured on too
_CALIBRATION_ANSWERS = 128


class SupervisedStage(TrainingStage[S]):
    """Closing figures are measured on the export, which the main process loads again once training is freed."""

    def make_loop(
        self, objective: Objective[Any], items: Sequence[Any], parameters: Mapping[str, nn.Parameter]
    ) -> SupervisedLoop[Any]:
        settings = self.settings
        train, held_out = self.split(items)
        if isinstance(objective, offline.PairwiseLoss):
            train = [part for item in train for part in offline.divide(item, settings.batch_size)]
        epoch = steps_per_epoch([objective.size(item) for item in train], settings.batch_size)
        self.steps = settings.steps or settings.epochs * epoch
        self.supervised = SupervisedLoop(objective, train, settings.batch_size, self.updater(parameters), settings.seed)
        batches = map(self.supervised.batch, range(min(self.steps, epoch)))
        self.trained: Lineage = self.lineage(item for batch in batches for item in batch)
        self.held_out = self._unseen(held_out)[:_MOST_HELD_OUT]
        return self.supervised

    def _unseen(self, held_out: list[Any]) -> list[Any]:
        kept, notes = unseen(held_out, self.trained.seen), []
        if seen := count_units(held_out) - count_units(kept):
            notes.append(f"{seen} are left out of the figures, as this model or an ancestor trains on their prompts")
        if kept and self.trained.unrecorded:
            notes.append(f"nothing records whether {', '.join(self.trained.unrecorded)} trained on them")
        if notes:
            self.notes["held out"] = note = "; ".join(notes)
            self.say(f"of those held out, {note}")
        return kept

    def comparisons(
        self, model: Policy | RewardModel, purpose: Literal["policy", "reward"]
    ) -> list[data.EncodedComparison]:
        longest = self.settings.longest(model.backbone.context)
        return self.kept(model.renderer.encode_comparisons(self.data.comparisons(), longest, purpose=purpose), "pairs")

    def free_training(self) -> None:
        self.atomic = None
        for name in ("supervised", "policy", "reference", "reward_model"):
            vars(self).pop(name, None)
        gc.collect()
        torch.cuda.empty_cache()

    @torch.no_grad()
    def measure(self, objective: Objective[Any], items: Sequence[Any], cluster: Cluster) -> dict[str, float]:
        return total(partial(objective.terms, items), cluster, self.compute.budget.retry)

    def results(self, figures: Mapping[str, float], trouble: str | None) -> dict[str, Any]:
        kind = "test" if self.trained.unrecorded else "held_out"
        if figures:
            self.say(f"{kind.replace('_', '-')} " + ", ".join(f"{name} {v:.3f}" for name, v in figures.items()))
        why = f"the last step, though {trouble}" if trouble else "the last step"
        results = {"steps": self.steps, "exported_step": self.steps, "exported_because": why}
        return results | {f"{kind}_{name}": value for name, value in figures.items()}

    def export_policy(self, assess: Callable[[Policy], tuple[dict[str, float], str | None]]) -> dict[str, Any]:
        """`assess` gives the figures of the export, and what is wrong with them."""
        self.free_training()
        exported = str(self.staging / "model")
        found = self.write(lambda: assess(Policy.load(exported, self.compute))) if self.held_out else ({}, None)
        self.stage_records(self.trained, results := self.results(*found))
        return results


class SFT(SupervisedStage[SFTSettings]):
    COMMAND = "sft"

    def build(self) -> SupervisedLoop[Any]:
        demonstrations = self.data.demonstrations()
        self.policy = policy = self.load_policy(train_fresh_tokens=True)
        items = self.kept(
            policy.renderer.encode_demonstrations(demonstrations, self.settings.longest(policy.backbone.context)),
            "rows",
            self.data.as_demonstrations(),
        )
        objective = offline.SFTLoss(policy, self.cluster)
        loop = self.make_loop(objective, open_demonstrations(items), policy.weights.trainable)
        self._at_start = self.measure(objective, self.held_out[:_ROWS_TO_COMPARE], self.cluster)
        return loop

    def export(self) -> dict[str, Any]:
        def assess(policy: Policy) -> tuple[dict[str, float], str | None]:
            objective = offline.SFTLoss(policy, alone := Cluster())
            parts = [rows for rows in (self.held_out[:_ROWS_TO_COMPARE], self.held_out[_ROWS_TO_COMPARE:]) if rows]
            losses = [self.measure(objective, rows, alone)["loss"] for rows in parts]
            loss = statistics.fmean(losses, [sum(map(action_count, rows)) for rows in parts])
            before, after = self._at_start["loss"], losses[0]
            trouble = (
                f"it is worse than the starting model: the loss on unseen rows rose from {before:.3f} to {after:.3f}"
            )
            return {"loss": loss}, None if after <= before else trouble

        self.stage_policy(self.policy, self.trained)
        return self.export_policy(assess)


class DPO(SupervisedStage[DPOSettings]):
    COMMAND = "dpo"

    def build(self) -> SupervisedLoop[Any]:
        self.policy = policy = self.load_policy()
        self.reference = self.load_reference(policy)
        scores = offline.implicit_rewards(policy, self.reference, self.settings.kl_coef)
        objective = offline.PairwiseLoss(scores, policy.backbone, self.cluster)
        items = open_comparisons(self.comparisons(policy, "policy"), self.data)
        return self.make_loop(objective, items, policy.weights.trainable)

    def export(self) -> dict[str, Any]:
        answers = [each for item in self.held_out for each in item.transcripts]
        rows = self.cluster.map(
            lambda mine: self.reference.logprobs([answers[at] for at in mine]), [len(each.ids) for each in answers]
        )
        before = dict(zip(answers, rows, strict=True))

        def assess(policy: Policy) -> tuple[dict[str, float], str | None]:
            scores = offline.log_ratios(
                policy, lambda batch: torch.cat([before[t] for t in batch]), self.settings.kl_coef
            )
            measured = self.measure(offline.PairwiseLoss(scores, policy.backbone, Cluster()), self.held_out, Cluster())
            figures = {name: measured[name] for name in ("loss", "accuracy")}
            trouble = f"it ranks only {figures['accuracy']:.0%} of the unseen pairs rightly, and the start 50%"
            return figures, None if figures["accuracy"] >= 0.5 else trouble

        self.stage_policy(self.policy, self.trained)
        return self.export_policy(assess)


class RewardTraining(SupervisedStage[RewardSettings]):
    COMMAND = "reward"
    OUTPUTS = ("model", "prompts_seen.json", "metrics.jsonl", "report.html", "report.json")

    def build(self) -> SupervisedLoop[Any]:
        settings = self.settings
        options = self.text_options(settings.model)
        if self.first_format == 1:  # which gave an encoder one text, and not a pair
            options["scoring"] = "text"
        self.reward_model = reward_model = RewardModel.load(
            settings.model, self.compute, lora_rank=settings.lora_rank, **options
        )
        self.describe(settings.model, reward_model)
        objective = offline.PairwiseLoss(offline.model_scores(reward_model), reward_model.backbone, self.cluster)
        return self.make_loop(objective, self.comparisons(reward_model, "reward"), reward_model.weights.trainable)

    def export(self) -> dict[str, Any]:
        items, folder = self.supervised.items, self.staging / "model"
        count = math.ceil(_CALIBRATION_ANSWERS * len(items) / sum(len(item.transcripts) for item in items))
        sample = [items[index] for index in shuffled(len(items), self.settings.seed, 0)[:count]]

        def save() -> None:
            with writing(self.out / "model"):
                self.reward_model.save(
                    folder, Calibration(), {each.ids[-1] for item in items for each in item.transcripts}
                )

        def assess() -> list[ScoredPair]:
            reward_model = RewardModel.load(str(folder), self.compute)
            logits = torch.cat(_logits(reward_model, sample))
            calibration = Calibration(logits.mean().item(), logits.std().item() or 1.0)
            config = json.loads((folder / "config.json").read_bytes()) | {"rlhf_calibration": asdict(calibration)}
            write_text(folder / "config.json", json.dumps(config, indent=2) + "\n")
            return [
                pair
                for group, (item, scores) in enumerate(
                    zip(self.held_out, _logits(reward_model, self.held_out), strict=True)
                )
                for pair in scored_pairs(
                    group, item.comparison, scores.tolist(), [*map(action_count, item.transcripts)]
                )
            ]

        self.write(save)
        self.free_training()
        figures, verdict = {}, ONLY_CHANCE
        if pairs := self.write(assess):
            notes = {"model": self.settings.model, **self.notes}
            self.write_report(report := assess_reward_model(pairs, notes, held_out=not self.trained.unrecorded))
            figures, verdict = {"accuracy": float(report.accuracy.value)}, report.verdict
        results = self.results(figures, f"it was {verdict}" if verdict == ONLY_CHANCE else None)
        labelled_by = tuple(name for source in self.settings.data for name in labellers(source))
        self.stage_records(replace(self.trained, verdict=verdict, labelled_by=labelled_by), results)
        return results


def _logits(reward_model: RewardModel, items: Sequence[data.EncodedComparison]) -> list[torch.Tensor]:
    """[answers] for each comparison."""
    if not items:
        return []
    logits = reward_model.logits([each.ids for item in items for each in item.transcripts])[:, 0]
    return list(logits.split([len(item.transcripts) for item in items]))


def scored_pairs(
    group: int, comparison: data.Comparison, scores: Sequence[float], lengths: Sequence[int]
) -> Iterator[ScoredPair]:
    """The pairs of one comparison for the reward-model report, from a score and a length for each answer."""
    texts = [text_of(answer) for answer in comparison.answers]
    for pair in comparison.pairs:
        sides = [values[side] for values in (texts, scores, lengths) for side in (pair.chosen, pair.rejected)]
        yield ScoredPair(group, text_of(comparison.prompt.content), *sides)  # type: ignore[arg-type]
