"""The settings as keyword arguments, for editors. docs/make_settings.py writes this file."""

from collections.abc import Callable, Sequence
from os import PathLike
from typing import Any, Literal, TypedDict

Place = str | PathLike[str]
Function = Callable[..., Any]
Data = Any  # a Place or several, a list of dicts, a Dataset or a DataFrame
Model = Any  # a Place, a loaded model, or for a reward a function


class ModelOptions(TypedDict, total=False):
    model: Model
    tokenizer: Any
    peft_config: Any
    from_checkpoint: Place | None
    lora_rank: int
    lora_alpha: float | None
    lora_targets: str | Sequence[str]
    continue_adapter: bool


class DataOptions(TypedDict, total=False):
    data: Data
    split: str | None
    columns: dict[str, Any]
    max_length: int | None


class OutputOptions(TypedDict, total=False):
    out: Place


class RewardOptions(TypedDict, total=False):
    reward: Model
    reward_weight: float | Sequence[float]
    reward_label: str | Sequence[str]
    reward_timeout: float


class StepOptions(TypedDict, total=False):
    steps: int
    prompts_per_step: int
    samples_per_prompt: int
    eval_every: int


class SamplingOptions(TypedDict, total=False):
    max_new_tokens: int
    temperature: float
    stop: str | Sequence[str]
    kv_cache_tokens: int | None


class ToolOptions(TypedDict, total=False):
    tools: Place | Function | Sequence[Place | Function]
    environment_factory: Place | Function | None
    max_turns: int
    max_episode_tokens: int
    tool_timeout: float
    concurrent_calls: int


class KLOptions(TypedDict, total=False):
    kl_coef: float
    kl_budget: float | None
    kl_placement: Literal["reward", "k3_loss"]
    sft_data: Data
    sft_coef: float


class ReferenceOptions(TypedDict, total=False):
    reference: Model


class OptimizerOptions(TypedDict, total=False):
    learning_rate: float
    schedule: Literal["linear", "cosine", "constant"]
    warmup: float | None
    weight_decay: float
    max_grad_norm: float
    activation_checkpointing: bool


class CutOffOptions(TypedDict, total=False):
    no_stop_penalty: float
    overlong_penalty: float
    mask_cut_off: bool


class AlgorithmOptions(TypedDict, total=False):
    algorithm: Literal[
        "ppo", "grpo", "rloo", "reinforce++", "dr_grpo", "dapo", "gspo", "reinforce", "reinforce_baseline", "a2c"
    ]
    estimator: Literal["gae", "returns", "group", "leave_one_out"]
    advantage_scale: Literal["none", "group", "batch"]
    ratio: Literal["token", "sequence", "geometric"]
    reduction: Literal["token", "sequence", "constant"]
    update_epochs: int
    minibatches: int
    clip_low: float
    clip_high: float
    target_kl: float | None
    discount: float
    entropy_coef: float
    dynamic_sampling: bool


class CriticOptions(TypedDict, total=False):
    critic: Literal["shared", "separate"]
    gae_lambda: float
    value_clip: float | None


class HeldOutOptions(TypedDict, total=False):
    held_out: float
    eval_data: Data
    eval_split: str | None


class JudgeOptions(TypedDict, total=False):
    judge: Model
    judge_label: str | None


class TemplateOptions(TypedDict, total=False):
    format: Literal["auto", "chat", "raw"]
    chat_template: Place | None
    chat_template_kwargs: dict[str, Any]


class CheckpointOptions(TypedDict, total=False):
    save_every: int
    save_minutes: float
    keep_checkpoints: int
    trackers: Literal["tensorboard", "wandb", "trackio"] | Sequence[Literal["tensorboard", "wandb", "trackio"]]


class RuntimeOptions(TypedDict, total=False):
    seed: int
    precision: Literal["auto", "fp32", "bf16"]
    micro_batch_tokens: int | None
    speedups: bool
    trust_remote_code: bool


class ShardingOptions(TypedDict, total=False):
    sharding: Literal["auto", "none", "fsdp"]


class SupervisedOptions(TypedDict, total=False):
    epochs: int
    steps: int | None
    batch_size: int
    eval_every: int | None


class DecodingOptions(TypedDict, total=False):
    samples_per_prompt: int
    greedy: bool


class SFT(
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
    total=False,
):
    pass


class Reward(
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
    total=False,
):
    pass


class Online(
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
    total=False,
):
    pass


class DPO(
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
    total=False,
):
    kl_coef: float


class Inspect(DataOptions, TemplateOptions, total=False):
    model: Model
    tokenizer: Any
    max_new_tokens: int
    trust_remote_code: bool
    as_json: bool


class Sample(
    DataOptions,
    OutputOptions,
    SamplingOptions,
    DecodingOptions,
    RewardOptions,
    ToolOptions,
    TemplateOptions,
    RuntimeOptions,
    total=False,
):
    model: Model
    tokenizer: Any
    max_prompts: int | None


class Pairs(
    DataOptions,
    OutputOptions,
    RewardOptions,
    SamplingOptions,
    ToolOptions,
    TemplateOptions,
    RuntimeOptions,
    total=False,
):
    model: Model
    tokenizer: Any
    max_prompts: int | None
    samples_per_prompt: int
    min_gap: float


class Score(DataOptions, OutputOptions, RewardOptions, RuntimeOptions, total=False):
    pass


class Eval(
    DataOptions,
    OutputOptions,
    RewardOptions,
    JudgeOptions,
    SamplingOptions,
    DecodingOptions,
    ToolOptions,
    TemplateOptions,
    RuntimeOptions,
    total=False,
):
    model: Model
    tokenizer: Any
    reference: Model
    max_prompts: int
    text: Data


class Export(TypedDict, total=False):
    checkpoint: Literal["last", "best"] | int
    adapter_only: bool
    dtype: Literal["auto", "fp32", "bf16", "fp16"]
    out: Place | None
    data: Data
    push_to_hub: str | None
    private: bool


class Chat(SamplingOptions, TemplateOptions, RuntimeOptions, total=False):
    max_new_tokens: int
    model: Model
    tokenizer: Any
    reference: Model
    system: str | None


class Sanity(TypedDict, total=False):
    full: bool
    out: Place | None
    seed: int


class Recipe(TypedDict, total=False):
    name: str
    out: Place


class Run(TypedDict, total=False):
    model: Model
    tokenizer: Any
    out: Place
    seed: int
    steps: int
    learning_rate: float
    lora_rank: int
    held_out: float
    max_length: int | None
    max_new_tokens: int
    temperature: float
    precision: Literal["auto", "fp32", "bf16"]
    micro_batch_tokens: int | None
    activation_checkpointing: bool
    save_every: int
    trackers: Literal["tensorboard", "wandb", "trackio"] | Sequence[Literal["tensorboard", "wandb", "trackio"]]
    trust_remote_code: bool
    speedups: bool
    kv_cache_tokens: int | None
    save_minutes: float
    reward_timeout: float
    sharding: Literal["auto", "none", "fsdp"]
    chat_template_kwargs: dict[str, Any]
    lora_alpha: float | None
    lora_targets: str | Sequence[str]
    algorithm: Literal[
        "ppo", "grpo", "rloo", "reinforce++", "dr_grpo", "dapo", "gspo", "reinforce", "reinforce_baseline", "a2c"
    ]
    prompts_per_step: int
    samples_per_prompt: int
    kl_coef: float
    kl_budget: float | None
    sft: SFT | None
    pairs: Pairs | None
    reward: Reward | None
    rl: Online | None
    eval: Eval | None
