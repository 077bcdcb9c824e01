"""`rlhf dpo`: direct preference optimisation."""

import torch
from torch import Tensor

from rlhf import data
from rlhf.commands.cut_off import open_comparisons
from rlhf.commands.examples import kept, train_and_held_out
from rlhf.commands.models import load_policy, load_reference, stage_policy, stage_records
from rlhf.commands.supervised import Fit, fit, free_memory, measure, summarise
from rlhf.config.schema import DPOSettings
from rlhf.distributed.cluster import Cluster
from rlhf.models import Policy
from rlhf.runs.result import Summary
from rlhf.runs.run import Run
from rlhf.train.offline import PairwiseLoss, divided, implicit_rewards, log_ratios

Logprobs = dict[data.Transcript, Tensor]


def dpo(run: Run[DPOSettings]) -> Summary:
    fitted, reference = _train(run)
    free_memory()
    figures, trouble = run.on_main(lambda: _assess(run, fitted, reference)) if fitted.held_out else ({}, None)
    stage_records(run, fitted.lineage, summary := summarise(run, fitted, figures, trouble))
    return summary


def _train(run: Run[DPOSettings]) -> tuple[Fit[data.EncodedComparison], Logprobs]:
    """Also returns the reference's log-probabilities of the held-out answers."""
    settings, policy = run.settings, load_policy(run)
    reference, longest = load_reference(run, policy), settings.longest(policy.backbone.context)

    def encode(rows: data.Data) -> list[data.EncodedComparison]:
        encoded = policy.renderer.encode_comparisons(rows.comparisons(), longest, purpose="policy")
        return open_comparisons(kept(run, rows, encoded, "pairs"), rows)

    train, held_out = train_and_held_out(run, encode)
    objective = PairwiseLoss(implicit_rewards(policy, reference, settings.kl_coef), policy.backbone, run.cluster)
    fitted = fit(run, policy, objective, divided(train, settings.batch_size), held_out)
    stage_policy(run, policy, fitted.lineage)

    answers = [each for item in fitted.held_out for each in item.transcripts]
    costs = [len(each.ids) for each in answers]
    rows = run.cluster.map(lambda mine: reference.logprobs([answers[at] for at in mine]), costs)
    return fitted, dict(zip(answers, rows, strict=True))


def _assess(
    run: Run[DPOSettings], fitted: Fit[data.EncodedComparison], reference: Logprobs
) -> tuple[dict[str, float], str | None]:
    """The export's loss and accuracy on held-out pairs, and what is wrong with them."""
    policy = Policy.load(str(run.staging / "model"), run.compute)
    scores = log_ratios(policy, lambda batch: torch.cat([reference[each] for each in batch]), run.settings.kl_coef)
    figures = measure(run, PairwiseLoss(scores, policy.backbone, Cluster()), fitted.held_out, Cluster())
    trouble = f"it ranks only {figures['accuracy']:.0%} of the unseen pairs rightly, and the reference 50%"
    return figures, None if figures["accuracy"] >= 0.5 else trouble
