"""From prompts to scored episodes: the one rollout that training, evaluation, sampling and labelling share."""

from rlhf.rollout.episode import Episode
from rlhf.rollout.rollout import Task, rollout

__all__ = ["Episode", "Task", "rollout"]
