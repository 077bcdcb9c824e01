"""The objectives of the supervised loop."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import torch
from torch import Tensor

from rlhf.core.losses import bradley_terry_loss
from rlhf.core.masked import length_mask, unflatten
from rlhf.data.examples import EncodedComparison, Transcript
from rlhf.distributed.cluster import Cluster
from rlhf.models import Policy, Reference, RewardModel
from rlhf.models.backbone import Backbone
from rlhf.models.packing import packed_length
from rlhf.models.policy import action_count
from rlhf.train.update import Term

Scores = Callable[[Sequence[Transcript]], Tensor]
"""One number for each transcript of a micro-batch."""


@dataclass(frozen=True)
class SFTLoss:
    """Cross-entropy on the replies, with every token of the batch weighted equally."""

    policy: Policy
    cluster: Cluster

    def size(self, item: Transcript) -> int:
        return 1

    def terms(self, batch: Sequence[Transcript]) -> Iterator[Term]:
        count = sum(map(action_count, batch))
        pieces = self.policy.backbone.micro_batches([[each.ids] for each in batch], self.cluster)
        for piece in pieces:
            transcripts = [batch[index] for index in piece]
            loss = -self.policy.read(transcripts)[0].sum() / count
            yield Term(loss, {"tokens": _tokens(transcripts)}, is_last=piece is pieces[-1])


@dataclass(frozen=True)
class PairwiseLoss:
    """The Bradley-Terry loss on `scores`, with every pair weighted equally and each answer scored once."""

    scores: Scores
    backbone: Backbone
    cluster: Cluster

    def size(self, item: EncodedComparison) -> int:
        return len(item.comparison.pairs)

    def terms(self, batch: Sequence[EncodedComparison]) -> Iterator[Term]:
        count = sum(map(self.size, batch))
        sequences = [[each.ids for each in item.transcripts] for item in batch]
        pieces = self.backbone.micro_batches(sequences, self.cluster)
        parts = [part for piece in pieces for part in self._fitting([batch[index] for index in piece])]
        for items in parts:
            yield replace(self._term(items, count), is_last=items is parts[-1])

    def _term(self, items: list[EncodedComparison], count: int) -> Term:
        transcripts = [each for item in items for each in item.transcripts]
        firsts = accumulate((len(item.transcripts) for item in items), initial=0)
        pairs = [(first, pair) for first, item in zip(firsts, items, strict=False) for pair in item.comparison.pairs]
        scores = self.scores(transcripts)
        chosen = scores[[first + pair.chosen for first, pair in pairs]]
        differences = chosen - scores[[first + pair.rejected for first, pair in pairs]]
        loss = bradley_terry_loss(differences, scores.new_tensor([pair.margin for _, pair in pairs]))
        wins = (differences.detach().sign() + 1) / 2
        return Term(loss.sum() / count, {"accuracy": wins.sum() / count, "tokens": _tokens(transcripts)})

    def _fitting(self, items: list[EncodedComparison]) -> list[list[EncodedComparison]]:
        """A comparison far beyond the budget runs in parts, at the price of scoring some answers again."""
        pairs = self.size(items[0])
        if len(items) > 1 or pairs == 1 or _tokens(items[0].transcripts) <= 2 * self.backbone.budget.tokens:
            return [items]
        return [part for half in divide(items[0], -(-pairs // 2)) for part in self._fitting([half])]


def divided(items: Sequence[EncodedComparison], most_pairs: int) -> list[EncodedComparison]:
    """So that no comparison overfills a batch."""
    return [part for item in items for part in divide(item, most_pairs)]


def divide(item: EncodedComparison, most_pairs: int) -> list[EncodedComparison]:
    """Comparisons of at most `most_pairs` pairs, each with only the answers that its pairs name."""
    if len(item.comparison.pairs) <= most_pairs:
        return [item]
    parts = []
    for start in range(0, len(item.comparison.pairs), most_pairs):
        comparison, used = item.comparison.only(item.comparison.pairs[start : start + most_pairs])
        parts.append(EncodedComparison(comparison, tuple(item.transcripts[side] for side in used)))
    return parts


def model_scores(reward_model: RewardModel) -> Scores:
    return lambda transcripts: reward_model.read([each.ids for each in transcripts])[:, 0]


def implicit_rewards(policy: Policy, reference: Reference, kl_coef: float) -> Scores:
    """DPO (Rafailov et al. 2023): the reward for which the policy would be optimal, up to a constant a prompt."""

    def logprobs(transcripts: Sequence[Transcript]) -> Tensor:
        with torch.no_grad(), reference.active():
            return reference.policy.read(transcripts)[0]

    return log_ratios(policy, logprobs, kl_coef)


def log_ratios(policy: Policy, reference_logprobs: Callable[[Sequence[Transcript]], Tensor], scale: float) -> Scores:
    """Of each whole reply, times `scale`. `reference_logprobs` gives [actions] for a micro-batch."""

    def scores(transcripts: Sequence[Transcript]) -> Tensor:
        before = reference_logprobs(transcripts)
        after = policy.read(transcripts)[0]
        mask = length_mask([action_count(each) for each in transcripts], after.device)
        return scale * unflatten(after - before.to(after.device), mask).sum(1)

    return scores


def _tokens(transcripts: Sequence[Transcript]) -> int:
    return packed_length([each.ids for each in transcripts])
