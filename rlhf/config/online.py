"""The groups of settings of `rlhf ppo`, `grpo` and `rloo`. An algorithm's defaults are those of its preset."""

from dataclasses import asdict, fields
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field
from pydantic import NonNegativeFloat as NonNegative
from pydantic import PositiveFloat as Positive
from pydantic import PositiveInt as Size

from rlhf.algorithms import PRESETS, Algorithm, Estimator, KLPlacement, Ratio, Reduction, Scale
from rlhf.config.fields import Mark, Share, Source

_GRPO = PRESETS["grpo"]


class StepOptions(BaseModel, use_attribute_docstrings=True):
    """Steps and batches"""

    steps: Annotated[Size, Mark.LENGTH] = 100
    """Rounds of sampling and updating."""
    prompts_per_step: Size = 8
    """Prompts in a step, over all processes."""
    samples_per_prompt: Size = 4
    """Completions for each prompt."""
    eval_every: Size = 25
    """Steps between validations on held-out prompts, whose reward chooses the exported weights."""


class KLOptions(BaseModel, use_attribute_docstrings=True):
    """KL penalty"""

    kl_coef: NonNegative = 0.05
    """Reward lost for each nat of KL. With kl_budget it is only a starting value, which by default is estimated."""
    kl_budget: Positive | None = None
    """The most KL to the starting model, in nats a completion. The run then steers kl_coef to meet it."""
    kl_placement: KLPlacement = _GRPO.kl_placement
    """Charge the KL in the reward, which gives its true gradient, or in the loss, as the GRPO paper does."""
    sft_data: Annotated[Source | None, Mark.DATA] = None
    """Demonstrations to mix into every update, prompts_per_step rows at a time. --columns does not apply."""
    sft_coef: Positive = 0.1
    """The weight of the loss on sft_data."""

    @classmethod
    def implied(cls, given: dict[str, Any]) -> dict[str, Any]:
        return {"kl_coef": 0.0 if given.get("kl_budget") else cls.model_fields["kl_coef"].default}

    def idle(self) -> dict[str, str]:
        return ({} if self.sft_data else {"sft_coef": "there is no sft_data"}) | (
            {} if self.kl_coef or self.kl_budget else {"kl_placement": "kl_coef is 0"}
        )


class CutOffOptions(BaseModel, use_attribute_docstrings=True):
    """Completions that reach max_new_tokens"""

    no_stop_penalty: NonNegative = 0.0
    """Taken from the reward of a completion that is cut off."""
    overlong_penalty: NonNegative = _GRPO.overlong_penalty
    """A penalty that grows to this over the last fifth of max_new_tokens."""
    mask_cut_off: bool = False
    """Leave completions that are cut off out of the loss."""


class AlgorithmOptions(BaseModel, use_attribute_docstrings=True):
    """Algorithm"""

    algorithm: Literal[tuple(PRESETS)] = "grpo"  # type: ignore[valid-type]
    """A named algorithm, which sets the defaults of this group. By default the command's name."""
    estimator: Estimator = _GRPO.estimator
    """Advantages come from a critic, from plain returns, or from the other completions of the prompt."""
    advantage_scale: Scale = _GRPO.advantage_scale
    """Divide advantages by the standard deviation in each group, in the batch, or not at all."""
    ratio: Ratio = _GRPO.ratio
    """The importance ratio: each token's, the completion's, or the geometric mean of its tokens'."""
    reduction: Reduction = _GRPO.reduction
    """Weight tokens equally, completions equally, or divide by a constant."""
    update_epochs: Size = _GRPO.update_epochs
    """Passes over each step's completions."""
    minibatches: Size = _GRPO.minibatches
    """Updates in each pass."""
    clip_low: Annotated[float, Field(gt=0, lt=1)] = _GRPO.clip_low
    """With several updates a step, the ratio is clipped at 1 minus this."""
    clip_high: Positive = _GRPO.clip_high
    """With several updates a step, the ratio is clipped at 1 plus this."""
    target_kl: Positive | None = _GRPO.target_kl
    """With several updates a step, they stop once approx_kl, in nats a token, passes this."""
    discount: Share = _GRPO.discount
    """Gamma: a reward that comes n tokens later counts gamma to the n times."""
    entropy_coef: NonNegative = _GRPO.entropy_coef
    """Bonus for each nat of a token's entropy."""
    dynamic_sampling: bool = _GRPO.dynamic_sampling
    """Replace groups whose rewards are all equal by newly sampled ones."""

    @classmethod
    def implied(cls, given: dict[str, Any]) -> dict[str, Any]:
        return asdict(PRESETS.get(str(given.get("algorithm")), _GRPO))

    @property
    def choices(self) -> Algorithm:
        return Algorithm(**{field.name: getattr(self, field.name) for field in fields(Algorithm)})

    def idle(self) -> dict[str, str]:
        single = ["clip_low", "clip_high", "value_clip", "target_kl"] * (self.update_epochs == self.minibatches == 1)
        return dict.fromkeys(single, "a step makes a single update, so raise update_epochs or minibatches") | (
            {} if self.choices.needs_critic else dict.fromkeys(CriticOptions.model_fields, "there is no critic")
        )


class CriticOptions(BaseModel, use_attribute_docstrings=True):
    """Critic"""

    critic: Literal["shared", "separate"] = "shared"
    """A shared critic reads the policy's states. A separate one is its own model, started from the reward model."""
    gae_lambda: Share = _GRPO.gae_lambda
    """GAE's lambda: 0 trusts the critic, and 1 the sampled return."""
    value_clip: Positive | None = _GRPO.value_clip
    """How far a value may move in one step and still lower its loss."""
