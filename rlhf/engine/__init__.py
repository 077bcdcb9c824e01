"""Runs unmodified transformers models without doing any work twice."""

from rlhf.engine.batching import Budget
from rlhf.engine.loading import Compute
from rlhf.engine.policy import Policy, Reference
from rlhf.engine.sampler import Reply
from rlhf.engine.scorer import Scorer

__all__ = ["Budget", "Compute", "Policy", "Reference", "Reply", "Scorer"]
