"""Right by construction: at load, the fast path has to agree with the model's own forward pass."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from rlhf.data.examples import Ids

_WINDOW = 5
_TEXT = "The museum opens at nine, and the first tour of the day starts in the hall with the old maps of the city."


def probe_sequences(tokenizer: Any, context: int) -> list[Ids]:
    """Real text, in three sequences of which two share a prefix."""
    ids = tuple(tokenizer(_TEXT)["input_ids"] * 24)[: min(24, context)]
    third = len(ids) // 3
    return [ids, ids[:third] + ids[-third:], ids[third:]]


@contextmanager
def short_window(config: Any) -> Iterator[None]:
    """Narrows any sliding window to less than the probe's length, or the probe would never meet it."""
    window = getattr(config, "sliding_window", None)
    if window:
        config.sliding_window = _WINDOW
    try:
        yield
    finally:
        if window:
            config.sliding_window = window


def relative_error(measured: Tensor, expected: Tensor) -> float:
    """Relative to how states differ between tokens: some models add a huge constant to every state."""
    error = (measured.float() - expected).norm() / (expected - expected.mean(0)).norm().clamp(min=1e-12)
    return float(torch.nan_to_num(error, nan=torch.inf))
