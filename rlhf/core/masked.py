"""Ragged rows as padded tensors, and statistics that ignore the padding."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor


def length_mask(lengths: Sequence[int], device: torch.device | None = None) -> Tensor:
    """[rows, longest]: true in the first `lengths[row]` columns."""
    columns = torch.arange(max(lengths, default=0), device=device)
    return columns < torch.tensor(lengths, device=device)[:, None]


def unflatten(flat: Tensor, mask: Tensor) -> Tensor:
    """Lays `flat` [decisions] out as [rows, columns], with zeros in masked slots."""
    return flat.new_zeros(mask.shape).masked_scatter(mask, flat)


def keep(values: Tensor, mask: Tensor) -> Tensor:
    """Zeroes masked slots. Multiplying by the mask would let a NaN through."""
    return torch.where(mask, values, 0.0)


def mean(values: Tensor, mask: Tensor) -> Tensor:
    return keep(values, mask).sum() / mask.sum().clamp(min=1)


def variance(values: Tensor, mask: Tensor) -> Tensor:
    """The sample variance, and zero for fewer than two values."""
    return keep(values - mean(values, mask), mask).square().sum() / (mask.sum() - 1).clamp(min=1)


def whiten(values: Tensor, mask: Tensor) -> Tensor:
    return keep((values - mean(values, mask)) / (variance(values, mask).sqrt() + 1e-6), mask)


def explained_variance(predictions: Tensor, targets: Tensor, mask: Tensor) -> Tensor:
    """1 for perfect predictions, 0 for constant ones, and NaN when the targets do not vary."""
    total = variance(targets, mask)
    return torch.where(total > 0, 1 - variance(targets - predictions, mask) / total, torch.nan)


def finite_mean(values: Sequence[float]) -> float:
    finite = [value for value in values if math.isfinite(value)]
    return sum(finite) / len(finite) if finite else math.nan
