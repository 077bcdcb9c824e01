"""A reward model or classifier as a reward. It tokenizes the text itself."""

from collections.abc import Sequence

from rlhf.errors import UserError
from rlhf.models import RewardModel
from rlhf.rewards.completion import Completion


class ModelReward:
    """One output gives the calibrated score. Of several, `label` gives its probability, or a regression its value."""

    def __init__(self, reward_model: RewardModel, name: str, label: str | None = None) -> None:
        self.reward_model, self.name = reward_model, name
        self.shortened = 0  # texts so far that were beyond the model's context
        config = reward_model.model.config
        self._problem = config.problem_type
        self._label = _label_index(config.id2label, label, name) if config.num_labels > 1 else None

    def __call__(self, completions: Sequence[Completion]) -> list[float | None]:
        prompts, replies = [each.prompt.content for each in completions], [each.content for each in completions]
        encoded = self.reward_model.renderer.scoring_ids(prompts, replies, self.reward_model.backbone.context)
        self.shortened += encoded.shortened
        logits = self.reward_model.logits(encoded.items)
        if self._label is None:
            return self.reward_model.calibration(logits[:, 0]).tolist()
        if self._problem != "regression":
            logits = logits.sigmoid() if self._problem == "multi_label_classification" else logits.softmax(-1)
        return logits[:, self._label].tolist()


def _label_index(labels: dict[int, str], wanted: str | None, name: str) -> int:
    """With none chosen, only a label that says "positive" is safe to assume: LABEL_1 might mean toxic."""
    for index, label in labels.items():
        if label.casefold() == (wanted or "positive").casefold():
            return int(index)
    problem = f"has no label {wanted}" if wanted else "has several labels"
    raise UserError(f"{name} {problem}: set reward_label or judge_label to one of {', '.join(labels.values())}")
