"""Losses, unreduced: the update step weights them by counts over the whole batch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from rlhf.algorithms import Ratio, Reduction
from rlhf.core.masked import keep

# exp(20) is far outside any clip range, and its square is still finite in fp32.
_LOG_RATIO_LIMIT = 20.0


def importance_ratios(log_ratios: Tensor, mask: Tensor, level: Ratio) -> Tensor:
    """New over old probability, [rows, columns]: of each token, of the whole row, or the row's geometric mean."""
    log_ratios = keep(log_ratios, mask)
    if level != "token":
        count = mask.sum(1, keepdim=True).clamp(min=1) if level == "geometric" else 1
        log_ratios = (log_ratios.sum(1, keepdim=True) / count).expand_as(mask)
    return log_ratios.clamp(-_LOG_RATIO_LIMIT, _LOG_RATIO_LIMIT).exp()


def clipped_policy_loss(ratios: Tensor, advantages: Tensor, clip_low: float, clip_high: float) -> tuple[Tensor, Tensor]:
    """PPO's surrogate (Schulman et al. 2017), and where clipping took the gradient away. Element-wise."""
    plain = -advantages * ratios
    clipped = -advantages * ratios.clamp(1 - clip_low, 1 + clip_high)
    return torch.maximum(plain, clipped), clipped > plain


def clipped_value_loss(values: Tensor, old_values: Tensor, targets: Tensor, clip: float | None) -> Tensor:
    """Half the squared error, with no credit for moving further than `clip` from the old value."""
    errors = (values - targets).square()
    if clip is not None:
        errors = torch.maximum(errors, (values.clamp(old_values - clip, old_values + clip) - targets).square())
    return errors / 2


def k3(log_ratios: Tensor) -> Tensor:
    """Schulman's non-negative estimate of KL(p ‖ q), from log q − log p at samples of p. Element-wise."""
    log_ratios = log_ratios.clamp(max=_LOG_RATIO_LIMIT)
    return log_ratios.expm1() - log_ratios


def bradley_terry_loss(differences: Tensor, margins: Tensor) -> Tensor:
    """−log P(chosen wins), from chosen less rejected score, [pairs]. With log-ratios for scores, it is DPO."""
    return -F.logsigmoid(differences - margins)


def loss_weights(mask: Tensor, reduction: Reduction, horizon: int) -> Tensor:
    """[rows, columns]: each decision's share of the loss, given the mask of the whole batch.

    `token` weights decisions equally, `sequence` weights rows equally, and `constant` divides by the most
    decisions that the rows could have held.
    """
    if reduction == "token":
        return mask / mask.sum().clamp(min=1)
    if reduction == "sequence":
        return mask / (mask.sum(1, keepdim=True).clamp(min=1) * len(mask))
    return mask / (horizon * len(mask))
