"""Estimators of how much better an action was than expected."""

import torch
import torch.nn.functional as F
from torch import Tensor

from rlhf.core.masked import keep


def discounted_sums(values: Tensor, mask: Tensor, discount: float) -> Tensor:
    """y[t] = values[t] + discount * y[t + 1], all [rows, columns].

    Each pass doubles the number of terms summed, so a long episode takes few passes.
    """
    sums, reach = keep(values, mask), 1
    while reach < sums.shape[1]:
        sums = sums + discount**reach * F.pad(sums[:, reach:], (0, reach))
        reach *= 2
    return sums


def generalized_advantages(
    rewards: Tensor, values: Tensor, final_values: Tensor, mask: Tensor, discount: float, gae_lambda: float
) -> Tensor:
    """GAE (Schulman et al. 2016): the (discount * lambda)-weighted sum of later temporal differences.

    `rewards`, `values` and `mask` are [rows, columns]. `final_values` [rows] is the value of the state
    after a row's last action: zero if the episode ended, the critic's estimate if it was cut short.
    """
    continues = F.pad(mask, (0, 1))[:, 1:]
    next_values = torch.where(continues, F.pad(values, (0, 1))[:, 1:], final_values[:, None])
    return discounted_sums(rewards + discount * next_values - values, mask, discount * gae_lambda)


def group_centred(scores: Tensor, groups: Tensor) -> Tensor:
    """Each score less its group's mean (Shao et al. 2024). Both are [rows]; groups count from 0."""
    # The rounded mean of equal numbers can differ from them, and scaling would magnify that difference.
    shifted = scores - _per_group(scores, groups, "amin")
    return shifted - _per_group(shifted, groups, "mean")


def leave_one_out(scores: Tensor, groups: Tensor) -> Tensor:
    """Each score less the mean of the others in its group (Kool et al. 2019), and zero if it is alone."""
    sizes = groups.bincount()[groups]
    return group_centred(scores, groups) * sizes / (sizes - 1).clamp(min=1)


def group_deviation(scores: Tensor, groups: Tensor) -> Tensor:
    """[rows]: the sample standard deviation of each row's group. Exactly zero for equal scores."""
    squares = _per_group(group_centred(scores, groups).square(), groups, "sum")
    return (squares / (groups.bincount()[groups] - 1).clamp(min=1)).sqrt()


def _per_group(values: Tensor, groups: Tensor, reduce: str) -> Tensor:
    totals = values.new_zeros(int(groups.max()) + 1)
    return totals.scatter_reduce(0, groups, values, reduce, include_self=False)[groups]
