"""Align a small causal language model to preferences."""

from rlhf.api import (
    chat,
    dpo,
    evaluate,
    grpo,
    inspect,
    online,
    pairs,
    ppo,
    recipe,
    reward,
    rloo,
    run,
    sanity,
    score,
    sft,
)
from rlhf.errors import UserError

__all__ = [
    "UserError",
    "chat",
    "dpo",
    "evaluate",
    "grpo",
    "inspect",
    "online",
    "pairs",
    "ppo",
    "recipe",
    "reward",
    "rloo",
    "run",
    "sanity",
    "score",
    "sft",
]
