"""From prompts to scored episodes: the one rollout that training, evaluation, sampling and labelling share."""

from rlhf.rollout.episode import Episode, require_any_working
from rlhf.rollout.interaction import Interaction
from rlhf.rollout.rollout import rollout
from rlhf.rollout.task import Task

__all__ = ["Episode", "Interaction", "Task", "require_any_working", "rollout"]
