"""`rlhf sft`, `rlhf reward` and `rlhf dpo`: three objectives on the one supervised loop."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, TypeVar

import torch
from torch import nn

from rlhf import data
from rlhf.config.schema import DPOSettings, RewardSettings, SFTSettings, Supervised
from rlhf.data.turns import text_of
from rlhf.evaluation import ScoredPair, assess_reward_model
from rlhf.models import Policy, RewardModel
from rlhf.models.policy import action_count
from rlhf.models.reward_model import Calibration
from rlhf.stages.training import TrainingStage
from rlhf.train import offline
from rlhf.train.order import shuffled
from rlhf.train.supervised import Objective, SupervisedLoop, steps_per_epoch

S = TypeVar("S", bound=Supervised)

_MOST_HELD_OUT = 1000  # rows or prompts in the closing measurement
_CALIBRATION_ANSWERS = 128


class SupervisedStage(TrainingStage[S]):
    def make_loop(
        self, objective: Objective[Any], items: Sequence[Any], parameters: Mapping[str, nn.Parameter]
    ) -> SupervisedLoop[Any]:
        settings = self.settings
        train, self.held_out = self.split(items)
        if isinstance(objective, offline.PairwiseLoss):
            train = [part for item in train for part in offline.divide(item, settings.batch_size)]
        epoch = steps_per_epoch([objective.size(item) for item in train], settings.batch_size)
        self.steps = settings.steps or settings.epochs * epoch
        self.supervised = SupervisedLoop(objective, train, settings.batch_size, self.updater(parameters), settings.seed)
        return self.supervised

    def comparisons(
        self, model: Policy | RewardModel, purpose: Literal["policy", "reward"]
    ) -> list[data.EncodedComparison]:
        longest = self.settings.longest(model.backbone.context)
        return self.kept(model.codec.encode_comparisons(self.data.comparisons(), longest, purpose=purpose), "pairs")


class _PolicyStage(SupervisedStage[S]):
    policy: Policy

    def trained_items(self) -> Iterator[Any]:
        for step in range(min(self.steps, self.supervised.steps_per_epoch)):
            yield from self.supervised.batch(step)

    def export(self) -> dict[str, Any]:
        results: dict[str, Any] = {"steps": self.steps}
        if self.held_out:
            measured = self.supervised.measure(self.held_out[:_MOST_HELD_OUT])
            figures = {name: measured[name] for name in ("loss", "accuracy") if name in measured}
            results |= {f"held_out_{name}": value for name, value in figures.items()}
            self.terminal.say(f"{self.COMMAND}: held-out " + ", ".join(f"{k} {v:.3f}" for k, v in figures.items()))
        self.export_policy(self.policy, self.trained_items(), results)
        return results


class SFT(_PolicyStage[SFTSettings]):
    COMMAND = "sft"

    def build(self) -> SupervisedLoop[Any]:
        demonstrations = self.data.demonstrations()
        self.policy = policy = self.load_policy(chat_template=self.settings.chat_template, train_fresh_tokens=True)
        items = self.kept(
            policy.codec.encode_demonstrations(demonstrations, self.settings.longest(policy.backbone.context)), "rows"
        )
        return self.make_loop(offline.Imitation(policy, self.cluster), items, policy.weights.trainable)


class DPO(_PolicyStage[DPOSettings]):
    COMMAND = "dpo"

    def build(self) -> SupervisedLoop[Any]:
        self.policy = policy = self.load_policy()
        scores = offline.implicit_rewards(policy, self.load_reference(policy), self.settings.kl_coef)
        objective = offline.PairwiseLoss(scores, policy.backbone, self.cluster)
        return self.make_loop(objective, self.comparisons(policy, "policy"), policy.weights.trainable)


class RewardTraining(SupervisedStage[RewardSettings]):
    COMMAND = "reward"

    def build(self) -> SupervisedLoop[Any]:
        settings = self.settings
        self.scorer = scorer = RewardModel.load(
            settings.model, self.compute, lora_rank=settings.lora_rank, format=settings.format
        )
        self.describe(settings.model, scorer)
        objective = offline.PairwiseLoss(offline.model_scores(scorer), scorer.backbone, self.cluster)
        return self.make_loop(objective, self.comparisons(scorer, "reward"), scorer.weights.trainable)

    def export(self) -> dict[str, Any]:
        results: dict[str, Any] = {"steps": self.steps}
        if held_out := self.held_out[:_MOST_HELD_OUT]:
            pairs = [
                pair
                for group, (item, logits) in enumerate(zip(held_out, self._logits(held_out), strict=True))
                for pair in scored_pairs(group, item.comparison, logits, [*map(action_count, item.transcripts)])
            ]
            report = assess_reward_model(pairs, {"model": self.settings.model, **self.notes})
            self.write_report(report)
            results["held_out_accuracy"] = float(report.accuracy.value)
        endings = {each.ids[-1] for item in self.supervised.items for each in item.transcripts}
        calibration = self._calibration()
        self.export_model(lambda folder: self.scorer.save(folder, calibration, endings), results)
        return results

    def _logits(self, items: Sequence[data.EncodedComparison]) -> list[list[float]]:
        def work(mine: list[int]) -> list[list[float]]:
            logits = self.scorer.logits([each.ids for index in mine for each in items[index].transcripts])[:, 0]
            return [part.tolist() for part in logits.split([len(items[index].transcripts) for index in mine])]

        return self.cluster.map(work, [sum(len(each.ids) for each in item.transcripts) for item in items])

    def _calibration(self) -> Calibration:
        items = self.supervised.items
        count = math.ceil(_CALIBRATION_ANSWERS * len(items) / sum(len(item.transcripts) for item in items))
        sample = [items[index] for index in shuffled(len(items), self.settings.seed, 0)[:count]]
        logits = torch.tensor([logit for answers in self._logits(sample) for logit in answers])
        return Calibration(logits.mean().item(), logits.std().item() or 1.0)


def scored_pairs(
    group: int, comparison: data.Comparison, scores: Sequence[float], lengths: Sequence[int]
) -> Iterator[ScoredPair]:
    """The pairs of one comparison for the reward-model report, from a score and a length for each answer."""
    texts = [text_of(answer) for answer in comparison.answers]
    for pair in comparison.pairs:
        sides = [values[side] for values in (texts, scores, lengths) for side in (pair.chosen, pair.rejected)]
        yield ScoredPair(group, text_of(comparison.prompt.content), *sides)  # type: ignore[arg-type]
