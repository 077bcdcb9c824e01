"""Unmodified transformers models as a policy, its reference, a reward model and a critic."""

from rlhf.models.loading import Compute
from rlhf.models.policy import Policy, Reference
from rlhf.models.reward_model import RewardModel

__all__ = ["Compute", "Policy", "Reference", "RewardModel"]
