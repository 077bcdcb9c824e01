"""Align a small causal language model to preferences."""

from rlhf.api import dpo, evaluate, grpo, inspect, online, pairs, ppo, reward, rloo, run, sanity, score, sft
from rlhf.errors import UserError

__all__ = [
    "UserError",
    "dpo",
    "evaluate",
    "grpo",
    "inspect",
    "online",
    "pairs",
    "ppo",
    "reward",
    "rloo",
    "run",
    "sanity",
    "score",
    "sft",
]
