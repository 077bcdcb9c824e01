"""What TRL's options are called here, for the hint beside an unknown setting."""

from collections.abc import Collection

_OURS = {
    **dict.fromkeys(["model_name_or_path", "model_name"], "model"),
    **dict.fromkeys(["train_dataset", "dataset_name"], "data"),
    **dict.fromkeys(["max_completion_length", "response_length"], "max_new_tokens"),
    **dict.fromkeys(["max_prompt_length", "max_seq_length"], "max_length"),
    **dict.fromkeys(["num_iterations", "num_ppo_epochs"], "update_epochs"),
    **dict.fromkeys(["num_mini_batches", "steps_per_generation"], "minibatches"),
    **dict.fromkeys(["epsilon", "cliprange"], "clip_low"),
    **dict.fromkeys(["reward_funcs", "reward_model", "reward_model_path"], "reward"),
    **dict.fromkeys(["warmup_steps", "warmup_ratio"], "warmup"),
    **dict.fromkeys(["bf16", "fp16", "dtype", "torch_dtype"], "dtype precision"),
    "max_steps": "steps",
    **dict.fromkeys(["lora_target_modules", "target_modules"], "lora_targets"),
    **dict.fromkeys(["lora_r", "use_peft"], "lora_rank"),
    **dict.fromkeys(["stop_strings", "stop_token"], "stop"),
    **dict.fromkeys(["eval_steps", "eval_strategy"], "eval_every"),
    **dict.fromkeys(["save_steps", "save_strategy"], "save_every"),
    "output_dir": "out",
    "eval_dataset": "eval_data",
    "dataset_train_split": "split",
    "dataset_test_split": "eval_split",
    "dataset_text_field": "columns",
    "num_train_epochs": "epochs",
    "num_generations": "samples_per_prompt",
    "beta": "kl_coef",
    "ref_model": "reference",
    "value_model": "critic",
    "epsilon_high": "clip_high",
    "cliprange_value": "value_clip",
    "gamma": "discount",
    "lam": "gae_lambda",
    "loss_type": "reduction",
    "scale_rewards": "advantage_scale",
    "importance_sampling_level": "ratio",
    "reward_weights": "reward_weight",
    "mask_truncated_completions": "mask_cut_off",
    "missing_eos_penalty": "no_stop_penalty",
    "lr_scheduler_type": "schedule",
    "gradient_checkpointing": "activation_checkpointing",
    "save_total_limit": "keep_checkpoints",
    "report_to": "trackers",
    "chat_template_path": "chat_template",
    "max_tool_calling_iterations": "max_turns",
    "do_sample": "greedy",
}
_ADVICE = {
    **dict.fromkeys(
        ["per_device_train_batch_size", "gradient_accumulation_steps", "generation_batch_size"],
        "a whole step's size is batch_size, or in RL prompts_per_step times samples_per_prompt",
    ),
    "total_episodes": "that is steps times prompts_per_step times samples_per_prompt",
    "resume_from_checkpoint": "the same command resumes, and --from branches",
    "processing_class": "in Python, pass tokenizer beside a loaded model",
    "num_train_epochs": "RL counts steps",
    "lora_dropout": "dropout is always off",
    **dict.fromkeys(["push_to_hub", "hub_model_id"], "see `rlhf export --push-to-hub`"),
    **dict.fromkeys(["logging_steps", "log_completions"], "every step is logged, with some of its completions"),
    **dict.fromkeys(["top_p", "top_k", "min_p", "repetition_penalty"], "sampling follows the model's own distribution"),
    **dict.fromkeys(["use_vllm", "vllm_mode", "packing", "use_liger_kernel"], "the fast path is the default one"),
}


def hint(name: str, known: Collection[str]) -> str | None:
    """For one of TRL's names, given the names that the command has."""
    ours = [each for each in _OURS.get(name, "").split() if each in known]
    return f"TRL's {name} is {ours[0]} here" if ours else _ADVICE.get(name)
