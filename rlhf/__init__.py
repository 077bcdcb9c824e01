"""Align a small causal language model to preferences."""

from typing import TYPE_CHECKING, Any

from rlhf.api import (
    chat,
    dpo,
    evaluate,
    export,
    grpo,
    inspect,
    online,
    pairs,
    ppo,
    recipe,
    report,
    reward,
    rloo,
    run,
    sample,
    sanity,
    score,
    sft,
)
from rlhf.errors import StopTraining, UserError

if TYPE_CHECKING:
    from rlhf.rewards.scoring import score_texts
else:

    def __getattr__(name: str) -> Any:
        """`score_texts` needs torch, which --help should not wait for."""
        if name != "score_texts":
            raise AttributeError(f"module 'rlhf' has no attribute {name!r}")
        from rlhf.rewards.scoring import score_texts

        return score_texts


__all__ = [
    "StopTraining",
    "UserError",
    "chat",
    "dpo",
    "evaluate",
    "export",
    "grpo",
    "inspect",
    "online",
    "pairs",
    "ppo",
    "recipe",
    "report",
    "reward",
    "rloo",
    "run",
    "sample",
    "sanity",
    "score",
    "score_texts",
    "sft",
]
