"""The online loss of one micro-batch."""

import torch
from torch import Tensor

from rlhf.algorithms import Algorithm
from rlhf.core import losses
from rlhf.core.masked import keep, unflatten
from rlhf.train.credit import Credit
from rlhf.train.experience import Batch, Decisions
from rlhf.train.update import Term


def online_term(
    decisions: Decisions,
    batch: Batch,
    credit: Credit,
    weights: Tensor,
    algorithm: Algorithm,
    kl_coef: float,
    on_policy: bool,
) -> Term:
    """`weights` [rows, columns] are shares of the whole minibatch, so the terms add up to its loss.

    `on_policy` says that no update has happened since sampling. The ratio is then 1 by definition, and
    the rounding by which sampler and trainer differ is kept out of it.
    """
    mask = batch.mask
    logprobs = unflatten(decisions.logprobs, mask)
    log_ratios = keep(logprobs - (logprobs.detach() if on_policy else batch.logprobs), mask)
    drift = keep(logprobs - batch.reference_logprobs, mask)

    ratios = losses.importance_ratios(log_ratios, mask, algorithm.ratio)
    loss, clipped = losses.clipped_policy_loss(
        ratios, keep(credit.advantages, mask), algorithm.clip_low, algorithm.clip_high
    )
    # A whole-row ratio sums its gradient over the row, so terms of single decisions must not be averaged either.
    summed = mask.sum(1, keepdim=True) if algorithm.ratio == "sequence" else 1
    if algorithm.kl_placement == "k3_loss":
        loss = loss + summed * kl_coef * losses.k3(-drift)
    if algorithm.entropy_coef:
        loss = loss - summed * algorithm.entropy_coef * unflatten(decisions.entropies, mask)
    total = (loss * weights).sum()

    with torch.no_grad():
        sums = {
            "policy_loss": total.detach(),
            "kl": drift.sum(),
            "sampler_gap": keep(logprobs - batch.logprobs, mask).abs().sum(),
            "approx_kl": losses.k3(log_ratios).sum(),
            "clip_fraction": (clipped & mask).sum(),
        }
    if algorithm.needs_critic:
        values = unflatten(decisions.values, mask)
        old_values, targets = keep(batch.values, mask), keep(credit.value_targets, mask)
        value_loss = (losses.clipped_value_loss(values, old_values, targets, algorithm.value_clip) * weights).sum()
        total, sums["value_loss"] = total + value_loss, value_loss.detach()
    return Term(total, sums)
