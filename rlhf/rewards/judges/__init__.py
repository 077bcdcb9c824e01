"""A language model with a rubric as a reward: on our engine, or behind an OpenAI-compatible endpoint."""

from rlhf.rewards.judges.judge import Judge
from rlhf.rewards.judges.rubric import Rubric, read_rubric

__all__ = ["Judge", "Rubric", "read_rubric"]
