"""TRL's side of a training job: `python peer.py JOB_JSON TUNING_JSON`.

It imports nothing from `rlhf`, because PPO needs an older TRL in an environment of its own.
"""

import json
import math
import sys
import time
from collections.abc import Callable
from pathlib import Path

import lookup
import torch
import trl
import trl.trainer.utils
from datasets import Dataset
from inputs import prompt_ids, read_rows
from job import Job
from peft import LoraConfig, inject_adapter_in_model
from reward_function import variety
from torch._dynamo.utils import counters
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    PrinterCallback,
    Trainer,
    TrainerCallback,
    set_seed,
)
from tuning import Tuning

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def clock() -> float:
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


class StepLog(TrainerCallback):
    """Writes each step's metrics under the names that `rlhf` uses."""

    def __init__(self, job: Job) -> None:
        self.job, self.tokens, self.graphs = job, 0, 0

    def on_train_begin(self, args, state, control, **_) -> None:
        self.start = clock()

    def on_log(self, args, state, control, logs, **_) -> None:
        if "train_runtime" in logs or "eval_loss" in logs:
            return
        seconds, tokens = clock() - self.start, logs.get("num_tokens", 0)
        graphs = counters["stats"]["unique_graphs"]
        self.job.log(
            step=state.global_step,
            step_seconds=seconds,
            tokens=tokens - self.tokens,
            length=logs.get("completions/mean_length"),
            tool_calls=logs.get("tools/call_frequency"),
            reward=logs.get("reward"),
            compiled=graphs > self.graphs,
        )
        self.start, self.tokens, self.graphs = clock(), tokens, graphs


def weight_type(job: Job, tuning: Tuning) -> torch.dtype:
    return torch.bfloat16 if job.precision == "bf16" and not tuning.autocast else torch.float32


def load_tokenizer(name: str):
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.eos_token = tokenizer.eos_token or tokenizer.sep_token  # TRL needs one, and encoders lack it
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return tokenizer


def load_policy(job: Job, tuning: Tuning):
    options = {"dtype": weight_type(job, tuning), "attn_implementation": tuning.attention}
    return AutoModelForCausalLM.from_pretrained(job.model, **options).to(DEVICE)


def load_scorer(name: str, dtype: torch.dtype, **options):
    model = AutoModelForSequenceClassification.from_pretrained(name, dtype=dtype, **options)
    model.config.pad_token_id = load_tokenizer(name).pad_token_id
    model.config.use_cache = False
    return model.to(DEVICE)


def load_reward(job: Job):
    """A frozen model needs no fp32 copy, even under autocast."""
    return load_scorer(job.reward, weight_type(job, Tuning())).eval()


def label_probability(job: Job) -> Callable:
    """The reward function that `--reward-label` means: a class's probability for prompt plus reply."""
    model, tokenizer = load_reward(job), load_tokenizer(job.reward)

    @torch.inference_mode()
    def probability(prompts: list[str], completions: list[str], **_) -> list[float]:
        texts = [prompt + completion for prompt, completion in zip(prompts, completions, strict=True)]
        batch = tokenizer(texts, padding=True, truncation=True, return_tensors="pt").to(DEVICE)
        return model(**batch).logits.float().softmax(-1)[:, model.config.label2id[job.reward_label]].tolist()

    return probability


def lora(job: Job, task: str | None = "CAUSAL_LM") -> LoraConfig | None:
    if not job.lora_rank:
        return None
    return LoraConfig(r=job.lora_rank, lora_alpha=job.lora_rank, target_modules="all-linear", task_type=task)


def common_settings(job: Job, tuning: Tuning) -> dict:
    micro_batch = math.gcd(tuning.micro_batch, job.rows_per_step)
    return {
        "output_dir": job.out,
        "seed": job.seed,
        "learning_rate": job.learning_rate,
        "max_steps": job.steps or -1,
        "num_train_epochs": job.epochs or 1,
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": job.rows_per_step // micro_batch,
        "bf16": job.precision == "bf16" and tuning.autocast,
        "use_cpu": DEVICE == "cpu",
        "optim": tuning.optimizer,
        "torch_compile": tuning.compile,
        "gradient_checkpointing": False,
        "activation_checkpointing": False,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


def grpo(job: Job, tuning: Tuning) -> Trainer:
    policy = load_policy(job, tuning)
    stops = policy.generation_config.eos_token_id
    settings = trl.GRPOConfig(
        **common_settings(job, tuning),
        num_generations=job.samples_per_prompt,
        max_completion_length=job.max_new_tokens * (job.max_turns or 1),  # for the whole episode
        max_tool_calling_iterations=job.max_turns and job.max_turns - 1,
        temperature=job.temperature,
        beta=job.kl_coef,
        num_iterations=job.update_epochs,
        disable_dropout=True,
        pad_to_multiple_of=tuning.pad_to_multiple_of,
        cache_implementation=tuning.cache,
        use_transformers_continuous_batching=tuning.continuous_batching,
        # Its default takes nine tenths of the card, and leaves too little for the update.
        transformers_continuous_batching_config={"use_cuda_graph": DEVICE == "cuda", "max_memory_percent": 0.3},
        generation_kwargs={"eos_token_id": stops} if isinstance(stops, list) else None,
    )
    function = variety if job.reward.endswith(":variety") else label_probability(job) if job.reward_label else None
    trainer = trl.GRPOTrainer(
        policy,
        reward_funcs=function or load_reward(job),
        args=settings,
        train_dataset=Dataset.from_list(read_rows(job.data)),
        peft_config=lora(job),
        tools=job.tools and [getattr(lookup, job.tools.rpartition(":")[2])],
    )
    trainer.generation_config.disable_compile = not tuning.compile_generate
    return trainer


def ppo(job: Job, tuning: Tuning) -> Trainer:
    from trl.experimental.ppo import PPOConfig, PPOTrainer

    tokenizer = AutoTokenizer.from_pretrained(job.model, padding_side="left")
    # This trainer masks every pad token, which would hide the ends of turns if both had one id.
    tokenizer.pad_token = tokenizer.unk_token or tokenizer.pad_token or tokenizer.eos_token
    prompts = [prompt_ids(tokenizer, row["prompt"]) for row in read_rows(job.data)] * job.samples_per_prompt
    dataset = Dataset.from_dict({"input_ids": prompts})

    critic = load_scorer(job.reward, weight_type(job, tuning), attn_implementation=tuning.attention)
    if job.lora_rank:  # the critic trains no more weights than the policy does
        inject_adapter_in_model(lora(job, task=None), critic.base_model)

    # The trainer logs no reply length, so it is read from what the reward model is shown.
    reward, lengths = load_reward(job), []
    reward.base_model.register_forward_pre_hook(
        lambda _, __, inputs: lengths.append(inputs["attention_mask"].sum()), with_kwargs=True
    )

    class LogLength(TrainerCallback):
        def on_log(self, args, state, control, logs, **_) -> None:
            logs["completions/mean_length"] = (int(sum(lengths)) - sum(map(len, prompts))) / len(prompts)
            lengths.clear()

    settings = PPOConfig(
        **common_settings(job, tuning),
        total_episodes=job.steps * job.rows_per_step,
        num_ppo_epochs=job.update_epochs,
        num_mini_batches=job.minibatches,
        response_length=job.max_new_tokens,
        temperature=job.temperature,
        kl_coef=job.kl_coef,
        stop_token="eos",
        local_rollout_forward_batch_size=job.rows_per_step,
        num_sample_generations=0,
    )
    return PPOTrainer(
        settings,
        tokenizer,
        model=load_policy(job, tuning),
        ref_model=None,
        reward_model=reward,
        value_model=critic,
        train_dataset=dataset,
        eval_dataset=dataset,
        peft_config=lora(job),
        callbacks=[LogLength()],
    )


def supervised(job: Job, tuning: Tuning) -> Trainer:
    settings = common_settings(job, tuning) | {
        "max_length": job.max_length,
        "pad_to_multiple_of": tuning.pad_to_multiple_of,
        "train_sampling_strategy": tuning.grouping,
        "remove_unused_columns": False,  # keeps `length`, by which rows are grouped
    }
    parts = {"train_dataset": Dataset.from_json(job.data), "processing_class": load_tokenizer(job.model)}
    if job.command == "reward":
        model = load_scorer(job.model, weight_type(job, tuning), num_labels=1, attn_implementation=tuning.attention)
        return trl.RewardTrainer(model, trl.RewardConfig(**settings), peft_config=lora(job, "SEQ_CLS"), **parts)
    parts |= {"model": load_policy(job, tuning), "peft_config": lora(job)}
    if job.command == "dpo":
        return trl.DPOTrainer(args=trl.DPOConfig(**settings), **parts)
    if tuning.padding_free:
        settings["max_length"] = None  # TRL cannot truncate without padding; long rows are already gone
    return trl.SFTTrainer(args=trl.SFTConfig(**settings, padding_free=tuning.padding_free), **parts)


def train(job: Job, tuning: Tuning) -> Trainer:
    set_seed(job.seed)
    torch.backends.cuda.enable_cudnn_sdp(tuning.cudnn_attention)
    if tuning.head_chunk:
        trl.trainer.utils._CHUNKED_LOGPROB_CHUNK_SIZE = tuning.head_chunk  # TRL has no setting for it
    trainer = {"grpo": grpo, "ppo": ppo}.get(job.command, supervised)(job, tuning)
    trainer.model.to(weight_type(job, tuning))  # PEFT makes adapters fp32, which costs two casts a layer
    trainer.remove_callback(PrinterCallback)
    trainer.add_callback(StepLog(job))
    trainer.train()
    return trainer


if __name__ == "__main__":
    job = Job(**json.loads(sys.argv[1]))
    trainer = train(job, Tuning(**json.loads(sys.argv[2])))
    trainer.save_model(str(Path(job.out, "model")))
