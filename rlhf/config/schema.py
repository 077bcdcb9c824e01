"""Every setting, once. The flags, `--help`, YAML files, the Python API and docs/settings.md all come from here."""

from collections.abc import Callable
from dataclasses import asdict, fields
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator
from pydantic import NonNegativeFloat as NonNegative
from pydantic import NonNegativeInt as Count
from pydantic import PositiveFloat as Positive
from pydantic import PositiveInt as Size

from rlhf.algorithms import PRESETS, Algorithm, Estimator, KLPlacement, Ratio, Reduction, Scale
from rlhf.errors import UserError

T = TypeVar("T")

_LONGEST_BY_DEFAULT = 4096  # tokens

Location = Annotated[str, BeforeValidator(lambda value: str(value) if isinstance(value, Path) else value)]
Several = Annotated[list[T], BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value])]
RewardSpec = Location | Callable[..., Any]
Share = Annotated[float, Field(ge=0, le=1)]

LISTED_FIELDS = ("unused", "good", "bad")  # of `columns`, which take several values


def _joined(value: Any) -> str:
    return "|".join(map(str, value)) if isinstance(value, list | tuple) else str(value)


class Settings(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True, validate_by_name=True
    )

    @classmethod
    def implied(cls, given: dict[str, Any]) -> dict[str, Any]:
        """Defaults that depend on other settings."""
        return {}

    def idle(self) -> dict[str, str]:
        """The settings that would change nothing beside the others, each with the reason."""
        return {}

    @model_validator(mode="before")
    @classmethod
    def _fill(cls, given: dict[str, Any]) -> dict[str, Any]:
        return cls.implied(given) | given

    @model_validator(mode="after")
    def _refuse_idle(self) -> Self:
        defaults = {name: field.default for name, field in type(self).model_fields.items()} | self.implied(dict(self))
        for name, reason in self.idle().items():
            if getattr(self, name) != defaults[name]:
                raise UserError(f"the setting {name} would have no effect: {reason}")
        return self


class Reading(Settings):
    data: Annotated[Several[Location], Field(min_length=1)]
    """A file, a folder or a Hub data set. Several are read in turn."""
    split: str | None = None
    """The split of a Hub data set or saved folder."""
    columns: dict[str, Annotated[str, BeforeValidator(_joined)]] = {}
    """Which column holds what, as field=column, for layouts that are not recognised."""
    max_length: Size | None = None
    """Tokens of prompt plus reply. By default the model's context, up to 4096."""

    def longest(self, context: int) -> int:
        """The most tokens of prompt plus reply, for a model with this context."""
        if self.max_length and self.max_length > context:
            raise UserError(f"max_length is {self.max_length}, but the model's context is {context} tokens")
        return self.max_length or min(context, _LONGEST_BY_DEFAULT)

    def longest_prompt(self, context: int, max_new_tokens: int) -> int:
        if max_new_tokens >= (longest := self.longest(context)):
            raise UserError(
                f"max_new_tokens is {max_new_tokens}, which leaves no room for a prompt in {longest} tokens"
            )
        return longest - max_new_tokens


class Running(Settings):
    seed: Count = 0
    """Decides the data order, the samples and new weights."""
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """Of the arithmetic; trainable weights are always fp32. auto takes bf16 where it is fast and accurate."""
    micro_batch_tokens: Size | None = None
    """Tokens in one forward pass: sets memory, not results. By default 1024 on a CPU, and what fits on a GPU."""
    speedups: bool = True
    """Use each speed-up that passes its check at load. Turned off, models run on transformers' own code."""
    trust_remote_code: bool = False
    """Run code that comes with a model."""


class Templating(Settings):
    chat_template: Location | None = None
    """A .jinja file, or a model whose chat template to take. Only SFT takes one that brings new tokens."""
    chat_template_kwargs: dict[str, Any] = {}
    """Passed to the chat template, as name=value: enable_thinking=false, for one."""


class Formatting(Templating):
    format: Literal["auto", "chat", "raw"] = "auto"
    """How text prompts reach the model. auto makes them a user turn if it has a chat template."""


class Job(Running, Reading):
    out: Location
    """The folder for the results."""


class Sampling(Settings):
    max_new_tokens: Size = 64
    """The longest reply, in tokens."""
    temperature: Positive = 1.0
    """Of sampling. Log-probabilities and KL are taken at this temperature too."""
    kv_cache_tokens: Size | None = None
    """Tokens in the KV cache: sets memory, not results. By default 32768 on a CPU, and what fits on a GPU."""


class Rewarding(Settings):
    reward: Annotated[Several[RewardSpec], Field(min_length=1)]
    """A reward model or classifier, file.py:function or module:function. Several are summed."""
    reward_weight: Several[float] = []
    """One weight for each reward. By default all are 1."""
    reward_label: Several[str] = []
    """For each classifier with several labels, the one whose probability is the reward."""
    reward_timeout: Annotated[float, Field(gt=0, le=1e6)] = 600.0
    """Seconds that one call of a reward or judge function may take before the job stops."""

    @model_validator(mode="after")
    def _count_weights(self) -> Self:
        if self.reward_weight and len(self.reward_weight) != len(self.reward):
            raise UserError(f"reward_weight has {len(self.reward_weight)} values for {len(self.reward)} rewards")
        return self


class Judging(Settings):
    judge: RewardSpec | None = None
    """A second opinion, given like a reward. It only measures: it neither trains nor chooses weights."""
    judge_label: str | None = None
    """The judge's label, if it is a classifier with several."""

    def idle(self) -> dict[str, str]:
        return super().idle() | ({} if self.judge else {"judge_label": "there is no judge"})


class Training(Formatting, Job):
    LEARNING_RATES: ClassVar[tuple[float, float]]  # with LoRA, and for all weights

    model: Location
    """The model to start from: a Hub name or a folder."""
    learning_rate: Positive = 0.0
    """Adam's peak learning rate. The default depends on the stage and on lora_rank."""
    schedule: Literal["linear", "constant"] = "linear"
    """Of the learning rate. linear warms up over 5% of the steps, then falls toward zero."""
    lora_rank: Count = 16
    """Rank of LoRA on every linear layer. 0 trains all weights."""
    max_grad_norm: Positive = 1.0
    """Gradients are scaled down to this norm."""
    held_out: Annotated[float, Field(ge=0, lt=1)] = 0.1
    """Share of prompts kept out of training. Every stage picks the same ones."""
    activation_checkpointing: bool = False
    """Compute each layer again in the backward pass, for less memory."""
    save_every: Size = 50
    """Steps between checkpoints."""
    save_minutes: Positive = 5.0
    """A step that ends this long after the last checkpoint is saved too."""
    keep_checkpoints: Size = 2
    """How many of the newest checkpoints stay on disk."""
    trackers: Several[Literal["tensorboard", "wandb", "trackio"]] = []
    """Where else metrics go. By default nothing leaves the run folder."""

    @classmethod
    def implied(cls, given: dict[str, Any]) -> dict[str, Any]:
        return {"learning_rate": cls.LEARNING_RATES[given.get("lora_rank") in (0, "0")]}


class Supervised(Training):
    epochs: Size = 1
    """Passes over the data."""
    steps: Size | None = None
    """Optimizer steps, in place of epochs."""
    batch_size: Size = 16
    """Rows or pairs in a step, over all processes."""

    def idle(self) -> dict[str, str]:
        return {"epochs": "steps is set"} if self.steps else {}


class SFTSettings(Supervised):
    """Fine-tune a model on demonstrations, with the loss on replies only."""

    LEARNING_RATES = (3e-4, 3e-5)


class RewardSettings(Supervised):
    """Train a reward model on preferences, and report its held-out accuracy."""

    LEARNING_RATES = (5e-4, 5e-5)


class DPOSettings(Supervised):
    """Train a model on preferences directly, with no reward model or sampling."""

    LEARNING_RATES = (1e-4, 5e-6)

    kl_coef: Positive = 0.1
    """DPO's beta: the weight of the KL to the starting model."""


class OnlineSettings(Judging, Rewarding, Sampling, Training):
    """Train a model against a reward, with a KL penalty to where it started."""

    LEARNING_RATES = (3e-4, 1e-5)

    algorithm: Literal[tuple(PRESETS)] = "grpo"  # type: ignore[valid-type]
    """A preset of the settings from estimator on. By default the command's name."""
    steps: Size = 100
    """Rounds of sampling and updating."""
    prompts_per_step: Size = 8
    """Prompts in a step, over all processes."""
    samples_per_prompt: Size = 4
    """Replies to each prompt."""
    kl_coef: NonNegative = 0.05
    """Reward lost for each nat of KL. With kl_budget, the starting value: then 0 by default, which estimates it."""
    kl_budget: Positive | None = None
    """Nats a reply that the model may move. The run then finds the coefficient."""
    no_stop_penalty: NonNegative = 0.0
    """Taken from the reward of a reply that reaches max_new_tokens without stopping."""
    eval_every: Size = 25
    """Steps between checks on validation prompts, whose reward chooses the exported weights."""
    sft_data: Location | None = None
    """Demonstrations whose loss is mixed into every update, prompts_per_step rows at a time. Not mapped by columns."""
    sft_coef: Positive = 0.1
    """Weight of that loss."""
    critic: Literal["shared", "separate"] = "shared"
    """shared reads the policy's states. separate is a model of its own, started from the reward model."""
    estimator: Estimator = "group"
    """How advantages are estimated."""
    advantage_scale: Scale = "group"
    """Whose standard deviation divides the advantages."""
    ratio: Ratio = "token"
    """The importance ratio: each token's, the reply's, or the reply's geometric mean."""
    reduction: Reduction = "token"
    """Weight tokens equally, replies equally, or divide by a constant."""
    kl_placement: KLPlacement = "reward"
    """reward gives the true gradient of the KL. k3_loss is the GRPO paper's biased form."""
    update_epochs: Size = 1
    """Passes over each step's replies."""
    minibatches: Size = 1
    """Updates in each pass."""
    clip_low: Annotated[float, Field(gt=0, lt=1)] = 0.2
    """The ratio is clipped at 1 minus this."""
    clip_high: Positive = 0.2
    """The ratio is clipped at 1 plus this."""
    target_kl: Positive | None = None
    """A step's updates stop once approx_kl, in nats a token, passes this."""
    discount: Share = 1.0
    """Of later rewards, for each token."""
    gae_lambda: Share = 0.95
    """0 trusts the critic, 1 the sampled return."""
    value_clip: Positive | None = 0.2
    """How far a value may move in one step and still lower its loss."""
    entropy_coef: NonNegative = 0.0
    """Bonus for each nat of a token's entropy."""
    dynamic_sampling: bool = False
    """Replace groups whose rewards are all equal by newly sampled ones."""
    overlong_penalty: NonNegative = 0.0
    """A penalty that grows to this over the last fifth of max_new_tokens."""

    @classmethod
    def implied(cls, given: dict[str, Any]) -> dict[str, Any]:
        preset = asdict(PRESETS.get(str(given.get("algorithm")), PRESETS["grpo"]))
        return super().implied(given) | preset | {"kl_coef": 0.0 if given.get("kl_budget") else 0.05}

    @property
    def choices(self) -> Algorithm:
        return Algorithm(**{field.name: getattr(self, field.name) for field in fields(Algorithm)})

    def idle(self) -> dict[str, str]:
        reasons = {
            "there is no critic": (not self.choices.needs_critic, "critic gae_lambda value_clip"),
            "a step makes a single update, so raise update_epochs or minibatches": (
                self.update_epochs == self.minibatches == 1,
                "clip_low clip_high value_clip target_kl",
            ),
            "there is no sft_data": (not self.sft_data, "sft_coef"),
            "kl_coef is 0": (not (self.kl_coef or self.kl_budget), "kl_placement"),
            "nothing is checked, as held_out is 0": (not (self.held_out or self.judge or self.kl_budget), "eval_every"),
        }
        found = {name: reason for reason, (holds, names) in reasons.items() if holds for name in names.split()}
        return super().idle() | found

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        if self.samples_per_prompt < 2 and (self.choices.compares_groups or self.dynamic_sampling):
            raise UserError(f"{self.algorithm} compares replies to one prompt, so samples_per_prompt must be 2 or more")
        if self.minibatches > self.prompts_per_step * self.samples_per_prompt:
            raise UserError("minibatches is more than the replies of a step")
        return self


class EvalSettings(Judging, Rewarding, Sampling, Templating, Job):
    """Compare models with their reference on prompts that they were not trained on."""

    model: Annotated[Several[Location], Field(min_length=1)]
    """The model to judge. Several go into one report."""
    reference: Location
    """The model to compare with: usually the one that training started from."""
    max_prompts: Size = 256
    """The most prompts to use."""
    samples_per_prompt: Size = 4
    """Replies to each prompt, from each model."""
    text: Location | None = None
    """Held-out demonstrations or plain text for perplexity. By default the replies in data. Not mapped by columns."""


class PairsSettings(Rewarding, Sampling, Formatting, Job):
    """Sample a model and rank its replies with a reward, giving preference data."""

    model: Location
    """The model to sample."""
    max_prompts: Size | None = None
    """The most prompts to use. By default all."""
    samples_per_prompt: Annotated[int, Field(ge=2)] = 4
    """Replies to each prompt. Every two of them make a pair."""
    min_gap: NonNegative = 0.0
    """Pairs whose rewards differ by no more than this are left out."""


class ScoreSettings(Rewarding, Job):
    """Score the replies in a file of demonstrations or preferences."""

    def idle(self) -> dict[str, str]:
        return {"max_length": "a reward model reads as much as its context holds"}


class InspectSettings(Formatting, Reading):
    """Show what training would see in a file."""

    model: Location | None = None
    """The model whose tokenizer and chat template to use."""
    max_new_tokens: Count = 0
    """In a file of prompts, the room that RL would leave for each reply."""
    trust_remote_code: bool = False
    """Run code that comes with a model."""
    as_json: bool = Field(False, alias="json")
    """Print JSON."""


class ChatSettings(Sampling, Formatting, Running):
    """Talk to a model, beside its reference if one is given."""

    model: Location
    """The model to talk to."""
    reference: Location | None = None
    """A model that answers too."""
    system: str | None = None
    """A system prompt."""
    max_new_tokens: Size = 256
    """The longest reply, in tokens."""


class SanitySettings(Settings):
    """Check the algorithms against exact answers."""

    full: bool = False
    """Add the CartPole runs."""
    out: Location | None = None
    """A folder for plots."""
    seed: Count = 0
    """The first seed."""


class RecipeSettings(Settings):
    """Copy a shipped recipe and its data out for editing."""

    name: str
    """The recipe's name."""
    out: Location = "."
    """The folder to copy it to."""
