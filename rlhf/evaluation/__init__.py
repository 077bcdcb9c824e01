"""Statistics, diagnostics and reports on completions that were already sampled and scored."""

from rlhf.evaluation.candidates import Candidate, ScoredCompletion
from rlhf.evaluation.estimates import Estimate
from rlhf.evaluation.report import Report, compare
from rlhf.evaluation.reward_measures import ScoredPair
from rlhf.evaluation.reward_report import RewardReport, assess_reward_model
from rlhf.evaluation.summary import Summary, summarise

__all__ = [
    "Candidate",
    "Estimate",
    "Report",
    "RewardReport",
    "ScoredCompletion",
    "ScoredPair",
    "Summary",
    "assess_reward_model",
    "compare",
    "summarise",
]
