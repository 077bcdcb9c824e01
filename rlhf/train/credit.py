"""Credit assignment: from rewards and the KL penalty to an advantage for each decision."""

from dataclasses import dataclass

import torch
from torch import Tensor

from rlhf.algorithms import Algorithm
from rlhf.core import advantages as estimators
from rlhf.core.masked import keep, whiten
from rlhf.train.experience import Batch, Rows

_DEVIATION_FLOOR = 1e-4


@dataclass(frozen=True)
class Credit(Rows):
    """Both are [rows, columns]."""

    advantages: Tensor
    value_targets: Tensor


def assign_credit(batch: Batch, algorithm: Algorithm, kl_coef: float) -> Credit:
    """The sampled log-ratio is charged as a cost, which gives the true gradient of the KL term."""
    charged = kl_coef if algorithm.kl_placement == "reward" else 0.0
    costs = charged * keep(batch.logprobs - batch.reference_logprobs, batch.mask)
    if algorithm.compares_groups:
        advantages = _by_episode(batch, costs.sum(1), algorithm)
        return Credit(keep(advantages[:, None], batch.mask), torch.zeros_like(costs))

    # With no critic the values are zero, and GAE at lambda 1 is the plain return.
    gae_lambda = algorithm.gae_lambda if algorithm.needs_critic else 1.0
    advantages = estimators.generalized_advantages(
        batch.rewards - costs, batch.values, batch.final_values, batch.mask, algorithm.discount, gae_lambda
    )
    targets = keep(advantages + batch.values, batch.mask)
    return Credit(whiten(advantages, batch.mask) if algorithm.advantage_scale == "batch" else advantages, targets)


def episode_scores(batch: Batch, discount: float) -> Tensor:
    """[rows]: each episode's discounted return, without the KL."""
    rewards = keep(batch.rewards, batch.mask) * discount ** torch.arange(batch.mask.shape[1])
    return rewards.double().sum(1).to(rewards.dtype)  # equal returns must not differ by the tokens at which they fell


def score_spread(batch: Batch, algorithm: Algorithm) -> float:
    """The standard deviation of what the KL cost is weighed against, after any scaling that leaves the cost out."""
    scores = episode_scores(batch, algorithm.discount)
    if algorithm.compares_groups:
        scores = _by_episode(batch, torch.zeros_like(scores), algorithm)
    return float(scores.std(correction=0))


def _by_episode(batch: Batch, costs: Tensor, algorithm: Algorithm) -> Tensor:
    """[rows]: how each episode compares with the others of its group."""
    compare = estimators.group_centred if algorithm.estimator == "group" else estimators.leave_one_out
    scores = episode_scores(batch, algorithm.discount)
    task = compare(scores, batch.groups)
    if algorithm.advantage_scale == "group":
        task = task / (estimators.group_deviation(scores, batch.groups) + _DEVIATION_FLOOR)
    elif algorithm.advantage_scale == "batch" and len(scores) > 1:
        task = task / (scores.std() + _DEVIATION_FLOOR)

    # The cost stays out of the scaling, or a group of equal rewards would blow its noise up to unit size.
    drift = compare(costs, batch.groups)
    if algorithm.reduction == "sequence" and algorithm.ratio != "sequence":
        # These choices divide a row's gradient by its length. Undo that for the KL term.
        lengths = batch.mask.sum(1).float()
        drift = drift * lengths / lengths.mean()
    return task - drift
