"""The settings of each command. Flags, `--help`, YAML files, the Python API and docs/settings.md all come from here."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, create_model, model_validator
from pydantic import NonNegativeFloat as NonNegative
from pydantic import NonNegativeInt as Count
from pydantic import PositiveFloat as Positive
from pydantic import PositiveInt as Size

from rlhf.config.common import DataOptions, OutputOptions, RuntimeOptions, TemplateOptions
from rlhf.config.fields import Location, Mark, Several, Source
from rlhf.config.online import AlgorithmOptions, CriticOptions, CutOffOptions, KLOptions, StepOptions
from rlhf.config.rewards import JudgeOptions, RewardOptions
from rlhf.config.rollout import DecodingOptions, SamplingOptions, ToolOptions
from rlhf.config.settings import Settings
from rlhf.config.sharding import ShardingOptions
from rlhf.config.training import (
    CheckpointOptions,
    HeldOutOptions,
    ModelOptions,
    OptimizerOptions,
    ReferenceOptions,
    SupervisedOptions,
)
from rlhf.errors import UserError


class SFTSettings(
    Settings,
    ModelOptions,
    DataOptions,
    OutputOptions,
    SupervisedOptions,
    OptimizerOptions,
    HeldOutOptions,
    TemplateOptions,
    CheckpointOptions,
    RuntimeOptions,
    ShardingOptions,
):
    """Fine-tune a model on demonstrations. The loss is on the completions only."""

    LEARNING_RATES = (3e-4, 3e-5)


class RewardSettings(
    Settings,
    ModelOptions,
    DataOptions,
    OutputOptions,
    SupervisedOptions,
    OptimizerOptions,
    HeldOutOptions,
    TemplateOptions,
    CheckpointOptions,
    RuntimeOptions,
    ShardingOptions,
):
    """Train a reward model on preferences, and report its held-out accuracy."""

    LEARNING_RATES = (5e-4, 5e-5)


class DPOSettings(
    Settings,
    ModelOptions,
    DataOptions,
    OutputOptions,
    SupervisedOptions,
    ReferenceOptions,
    OptimizerOptions,
    HeldOutOptions,
    TemplateOptions,
    CheckpointOptions,
    RuntimeOptions,
    ShardingOptions,
):
    """Train a model on preferences directly, with no reward model or sampling."""

    LEARNING_RATES = (1e-4, 5e-6)

    kl_coef: Positive = 0.1
    """DPO's beta: the weight of the KL to the reference."""


class OnlineSettings(
    Settings,
    ModelOptions,
    DataOptions,
    OutputOptions,
    RewardOptions,
    StepOptions,
    SamplingOptions,
    ToolOptions,
    KLOptions,
    ReferenceOptions,
    OptimizerOptions,
    CutOffOptions,
    AlgorithmOptions,
    CriticOptions,
    HeldOutOptions,
    JudgeOptions,
    TemplateOptions,
    CheckpointOptions,
    RuntimeOptions,
    ShardingOptions,
):
    """Train a model against a reward, with a KL penalty to where it started."""

    LEARNING_RATES = (3e-4, 1e-5)

    def idle(self) -> dict[str, str]:
        validates = self.held_out or self.eval_data or self.judge or self.kl_budget
        return {} if validates else {"eval_every": "nothing is validated, as held_out is 0"}

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.samples_per_prompt < 2 and (self.choices.compares_groups or self.dynamic_sampling):
            raise UserError(
                f"{self.algorithm} compares completions of one prompt, so samples_per_prompt must be 2 or more"
            )
        if self.minibatches > self.prompts_per_step * self.samples_per_prompt:
            raise UserError("minibatches is more than the completions of a step")
        if self.reference and self.kl_budget:
            raise UserError("kl_budget limits the move from the starting model, so with a reference give kl_coef")
        return self


class EvalSettings(
    Settings,
    DataOptions,
    OutputOptions,
    RewardOptions,
    JudgeOptions,
    SamplingOptions,
    DecodingOptions,
    ToolOptions,
    TemplateOptions,
    RuntimeOptions,
):
    """Compare models with their reference, on prompts that they were not trained on."""

    model: Annotated[Several[Location], Field(min_length=1), Mark.MODEL]
    """The model to judge. Several go into one report."""
    reference: Annotated[Location, Mark.MODEL]
    """The model to compare with: usually the one that training started from."""
    max_prompts: Size = 256
    """The most prompts to use."""
    text: Annotated[Source | None, Mark.DATA] = None
    """Held-out demonstrations or plain text for perplexity. By default those in data. --columns does not apply."""


class SampleSettings(
    Settings,
    DataOptions,
    OutputOptions,
    SamplingOptions,
    DecodingOptions,
    RewardOptions,
    ToolOptions,
    TemplateOptions,
    RuntimeOptions,
):
    """Write completions for a file of prompts, with their scores if there is a reward."""

    NEEDS_REWARD = False

    model: Annotated[Location, Mark.MODEL]
    """The model to sample."""
    max_prompts: Size | None = None
    """The most prompts to use, drawn at random. By default all."""


class PairsSettings(
    Settings, DataOptions, OutputOptions, RewardOptions, SamplingOptions, ToolOptions, TemplateOptions, RuntimeOptions
):
    """Sample a model and rank its completions with a reward, giving preference data."""

    model: Annotated[Location, Mark.MODEL]
    """The model to sample."""
    max_prompts: Size | None = None
    """The most prompts to use, drawn at random. By default all."""
    samples_per_prompt: Annotated[int, Field(ge=2)] = 4
    """Completions for each prompt. Every two of them make a pair."""
    min_gap: NonNegative = 0.0
    """Pairs whose rewards differ by no more than this are left out."""


class ScoreSettings(Settings, DataOptions, OutputOptions, RewardOptions, RuntimeOptions):
    """Score the completions in a file of demonstrations or preferences."""

    def idle(self) -> dict[str, str]:
        return {"max_length": "a reward model reads as much as its context holds"}


class InspectSettings(Settings, DataOptions, TemplateOptions):
    """Show what training would see in a file."""

    model: Annotated[Location | None, Mark.MODEL] = None
    """The model whose tokenizer and chat template to use."""
    max_new_tokens: Count = 0
    """In a file of prompts, the room that RL would leave for each completion."""
    trust_remote_code: bool = False
    """Run code that comes with a model."""
    as_json: bool = Field(False, alias="json")
    """Print JSON."""


class ChatSettings(Settings, SamplingOptions, TemplateOptions, RuntimeOptions):
    """Talk to a model, beside its reference if one is given."""

    model: Annotated[Location, Mark.MODEL]
    """The model to talk to."""
    reference: Annotated[Location | None, Mark.MODEL] = None
    """A model that answers too."""
    system: str | None = None
    """A system prompt."""
    max_new_tokens: Size = 256
    """The longest completion, in tokens."""


class ReportSettings(Settings):
    """Draw the curves of live or finished runs, and say why one does not learn."""

    runs: Annotated[Several[Location], Field(min_length=1)]
    """The runs' folders."""
    out: Location | None = None
    """The HTML file to write."""


def _step_number(value: Any) -> Any:
    if isinstance(value, str) and value not in ("last", "best") and not value.removeprefix("step-").isdigit():
        raise UserError(f"checkpoint is {value!r}: it should be last, best or a step's number")
    return value.removeprefix("step-") if isinstance(value, str) else value


class ExportSettings(Settings):
    """Write a model from a checkpoint of a live, stopped or finished run."""

    run: Location
    """The run's folder, or one of its checkpoints."""
    checkpoint: Annotated[Literal["last", "best"] | Size, BeforeValidator(_step_number)] = "last"
    """last, a step's number, or best: the weights that RL's validation has chosen so far."""
    adapter_only: bool = False
    """Write the LoRA adapter for peft, in place of the merged model."""
    dtype: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """The type of the written weights. auto is that of the starting model, and fp32 for an adapter."""
    out: Location | None = None
    """A new or empty folder. By default one in the run's exports/."""
    data: Annotated[Several[Source], Mark.DATA] = Field(default=[])
    """A reward model's training data, which calibrates it, if that has moved or was in memory."""
    push_to_hub: str | None = None
    """A repository on the Hugging Face Hub to upload the export to, as owner/name."""
    private: bool = True
    """Make that repository private, if it is new."""

    def idle(self) -> dict[str, str]:
        return {} if self.push_to_hub else {"private": "there is no push_to_hub"}


class SanitySettings(Settings):
    """Check the algorithms against exact answers."""

    full: bool = False
    """Add the CartPole runs, and five seeds of the text grid world."""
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


COMPANIONS = [["data", "split", "columns"], ["reward", "reward_weight", "reward_label"], ["judge", "judge_label"]]
"""In each, the later settings describe the first, and mean nothing for another value of it."""

STAGES = ("sft", "pairs", "reward", "rl", "eval")
EVERY_STAGE = [
    *("seed", "steps", "learning_rate", "lora_rank", "held_out", "max_length", "max_new_tokens", "temperature"),
    *("precision", "micro_batch_tokens", "activation_checkpointing", "save_every", "trackers", "trust_remote_code"),
    *("speedups", "kv_cache_tokens", "save_minutes", "reward_timeout", "sharding"),
]
POLICY_STAGES = ["chat_template_kwargs", "lora_alpha", "lora_targets"]  # a reward model may be of another family
RL_ONLY = ["algorithm", "prompts_per_step", "samples_per_prompt", "kl_coef", "kl_budget"]

_online = OnlineSettings.model_fields
_top: dict[str, Any] = {
    name: (_online[name].annotation, _online[name]) for name in ("model", "out", *EVERY_STAGE, *POLICY_STAGES, *RL_ONLY)
}
_top |= dict.fromkeys(STAGES, (dict[str, Any] | None, None))
RunSettings = create_model(
    "RunSettings",
    __base__=Settings,
    __doc__="Chain the stages of a recipe: SFT, reward model, RL and report. "
    "A flag such as --rl.steps sets one stage's setting.",
    **_top,
)

SupervisedSettings = SFTSettings | RewardSettings | DPOSettings
TrainingSettings = SupervisedSettings | OnlineSettings
RolloutSettings = OnlineSettings | EvalSettings | SampleSettings | PairsSettings
JobSettings = TrainingSettings | RolloutSettings | ScoreSettings
"""Those of the commands that work in a run folder."""
