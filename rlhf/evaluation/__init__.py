"""Statistics, diagnostics and reports on replies that were already sampled and scored."""

from rlhf.evaluation.estimates import Estimate
from rlhf.evaluation.report import Report, compare
from rlhf.evaluation.reward_measures import ScoredPair
from rlhf.evaluation.reward_report import RewardReport, assess_reward_model
from rlhf.evaluation.samples import Candidate, Sample

__all__ = [
    "Candidate",
    "Estimate",
    "Report",
    "RewardReport",
    "Sample",
    "ScoredPair",
    "assess_reward_model",
    "compare",
]
