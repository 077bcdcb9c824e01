"""The groups of settings that say how completions are scored."""

from typing import Annotated, ClassVar, Self

from pydantic import BaseModel, Field, model_validator

from rlhf.config.fields import Function, Mark, Several
from rlhf.errors import UserError


class RewardOptions(BaseModel, use_attribute_docstrings=True):
    """Reward"""

    NEEDS_REWARD: ClassVar[bool] = True

    reward: Annotated[Several[Function], Mark.MODEL, Mark.CODE] = []
    """A reward model or classifier, file.py:function, module:function, or a judge's rubric.yaml. Several are summed."""
    reward_weight: Several[float] = []
    """One weight for each reward. By default all are 1."""
    reward_label: Several[str] = []
    """For each classifier with several labels, the one whose probability is the reward."""
    reward_timeout: Annotated[float, Field(gt=0, le=1e6), Mark.FREE] = 600.0
    """Seconds that one call of a reward or judge function, or one request to an endpoint, may take."""

    def idle(self) -> dict[str, str]:
        return {} if self.reward else {"reward_label": "there is no reward"}

    @model_validator(mode="after")
    def _count_rewards(self) -> Self:
        if self.NEEDS_REWARD and not (self.reward or getattr(self, "environment_factory", None)):
            raise UserError("missing setting reward (--reward)")
        if self.reward_weight and len(self.reward_weight) != len(self.reward):
            raise UserError(f"reward_weight has {len(self.reward_weight)} values for {len(self.reward)} rewards")
        return self


class JudgeOptions(BaseModel, use_attribute_docstrings=True):
    """Judge"""

    judge: Annotated[Function | None, Mark.MODEL, Mark.CODE] = None
    """A second opinion, given like a reward. It only measures: it neither trains nor chooses weights."""
    judge_label: str | None = None
    """The judge's label, if it is a classifier with several."""

    def idle(self) -> dict[str, str]:
        return {} if self.judge else {"judge_label": "there is no judge"}
