"""Samples tokens from logits, each row with a random number of its own."""

import torch
import torch.nn.functional as F
from torch import Tensor

_BLOCK = 256  # tokens


def sample_tokens(logits: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    """A token and its log-probability for each row of `logits` [rows, vocabulary], which are overwritten.

    Inverts the distribution function at `uniforms` [rows] in (0, 1], so a row depends on its own number alone.
    """
    probabilities = torch.softmax(logits, -1, out=logits)
    # First a block and then a token in it, since a running sum over the whole vocabulary is slow.
    size = probabilities.shape[1]
    whole = probabilities[:, : size - size % _BLOCK].unflatten(1, (size // _BLOCK, _BLOCK))
    totals = torch.cat([whole.sum(2), probabilities[:, size - size % _BLOCK :].sum(1, keepdim=True)], 1)
    blocks, shares = _invert(totals, uniforms[:, None].double())
    columns = blocks * _BLOCK + torch.arange(_BLOCK, device=blocks.device)
    tokens = columns.clamp(max=size - 1)
    candidates = probabilities.gather(1, tokens) * (columns < size)
    places = _invert(candidates, shares)[0]
    return tokens.gather(1, places)[:, 0], candidates.gather(1, places)[:, 0].log()


def _invert(weights: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
    """Where the running sum of `weights` [rows, n] reaches `shares` [rows, 1] of all, and what share of that entry."""
    sums = F.pad(weights.double().cumsum(1), (1, 0))
    targets = shares * sums[:, -1:]
    ends = torch.searchsorted(sums, targets).clamp(1, weights.shape[1])
    before, after = sums.gather(1, ends - 1), sums.gather(1, ends)
    return ends - 1, (targets - before) / (after - before)
