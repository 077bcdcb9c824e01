"""The settings as keyword arguments, for editors. docs/make_settings.py writes this file."""

from collections.abc import Callable, Sequence
from os import PathLike
from typing import Any, Literal, TypedDict

Place = str | PathLike[str]
Function = Callable[..., Any]
Data = Any  # a Place or several, a list of dicts, a Dataset or a DataFrame
Model = Any  # a Place, a loaded model, or for a reward a function


class Starting(TypedDict, total=False):
    model: Model
    tokenizer: Any
    peft_config: Any
    from_checkpoint: Place | None
    lora_rank: int
    lora_alpha: float | None
    lora_targets: str | Sequence[str]
    continue_adapter: bool


class Reading(TypedDict, total=False):
    data: Data
    split: str | None
    columns: dict[str, Any]
    max_length: int | None


class Writing(TypedDict, total=False):
    out: Place


class Rewarding(TypedDict, total=False):
    reward: Model
    reward_weight: float | Sequence[float]
    reward_label: str | Sequence[str]
    reward_timeout: float


class Stepping(TypedDict, total=False):
    steps: int
    prompts_per_step: int
    samples_per_prompt: int
    eval_every: int


class Sampling(TypedDict, total=False):
    max_new_tokens: int
    temperature: float
    stop: str | Sequence[str]
    kv_cache_tokens: int | None


class Interacting(TypedDict, total=False):
    tools: Place | Function | Sequence[Place | Function]
    environment_factory: Place | Function | None
    max_turns: int
    max_episode_tokens: int
    tool_timeout: float
    concurrent_calls: int


class Penalizing(TypedDict, total=False):
    kl_coef: float
    kl_budget: float | None
    kl_placement: Literal["reward", "k3_loss"]
    sft_data: Data
    sft_coef: float


class Anchoring(TypedDict, total=False):
    reference: Model


class Optimizing(TypedDict, total=False):
    learning_rate: float
    schedule: Literal["linear", "cosine", "constant"]
    warmup: float | None
    weight_decay: float
    max_grad_norm: float
    activation_checkpointing: bool


class CuttingOff(TypedDict, total=False):
    no_stop_penalty: float
    overlong_penalty: float
    mask_cut_off: bool


class Choosing(TypedDict, total=False):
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


class Criticizing(TypedDict, total=False):
    critic: Literal["shared", "separate"]
    gae_lambda: float
    value_clip: float | None


class HoldingOut(TypedDict, total=False):
    held_out: float
    eval_data: Data
    eval_split: str | None


class Judging(TypedDict, total=False):
    judge: Model
    judge_label: str | None


class Templating(TypedDict, total=False):
    format: Literal["auto", "chat", "raw"]
    chat_template: Place | None
    chat_template_kwargs: dict[str, Any]


class Saving(TypedDict, total=False):
    save_every: int
    save_minutes: float
    keep_checkpoints: int
    trackers: Literal["tensorboard", "wandb", "trackio"] | Sequence[Literal["tensorboard", "wandb", "trackio"]]


class Running(TypedDict, total=False):
    seed: int
    precision: Literal["auto", "fp32", "bf16"]
    micro_batch_tokens: int | None
    speedups: bool
    trust_remote_code: bool


class Sharding(TypedDict, total=False):
    sharding: Literal["auto", "none", "fsdp"]


class Supervised(TypedDict, total=False):
    epochs: int
    steps: int | None
    batch_size: int
    eval_every: int | None


class Decoding(TypedDict, total=False):
    samples_per_prompt: int
    greedy: bool


class SFT(
    Starting, Reading, Writing, Supervised, Optimizing, HoldingOut, Templating, Saving, Running, Sharding, total=False
):
    pass


class Reward(
    Starting, Reading, Writing, Supervised, Optimizing, HoldingOut, Templating, Saving, Running, Sharding, total=False
):
    pass


class Online(
    Starting,
    Reading,
    Writing,
    Rewarding,
    Stepping,
    Sampling,
    Interacting,
    Penalizing,
    Anchoring,
    Optimizing,
    CuttingOff,
    Choosing,
    Criticizing,
    HoldingOut,
    Judging,
    Templating,
    Saving,
    Running,
    Sharding,
    total=False,
):
    pass


class DPO(
    Starting,
    Reading,
    Writing,
    Supervised,
    Anchoring,
    Optimizing,
    HoldingOut,
    Templating,
    Saving,
    Running,
    Sharding,
    total=False,
):
    kl_coef: float


class Inspect(Reading, Templating, total=False):
    model: Model
    tokenizer: Any
    max_new_tokens: int
    trust_remote_code: bool
    as_json: bool


class Sample(Reading, Writing, Sampling, Decoding, Rewarding, Interacting, Templating, Running, total=False):
    model: Model
    tokenizer: Any
    max_prompts: int | None


class Pairs(Reading, Writing, Rewarding, Sampling, Interacting, Templating, Running, total=False):
    model: Model
    tokenizer: Any
    max_prompts: int | None
    samples_per_prompt: int
    min_gap: float


class Score(Reading, Writing, Rewarding, Running, total=False):
    pass


class Eval(Reading, Writing, Rewarding, Judging, Sampling, Decoding, Interacting, Templating, Running, total=False):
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


class Chat(Sampling, Templating, Running, total=False):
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
