"""Unmodified transformers models as a policy, its reference, a reward model and a critic."""

from rlhf.models.compute import Compute
from rlhf.models.lora import Lora
from rlhf.models.policy import Policy
from rlhf.models.reference import Reference
from rlhf.models.reward_model import RewardModel

__all__ = ["Compute", "Lora", "Policy", "Reference", "RewardModel"]
