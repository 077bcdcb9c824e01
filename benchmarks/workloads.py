"""The speed workloads: for each, its data file and its job."""

from dataclasses import replace
from pathlib import Path

from job import Job

# The learning rate is tiny so that both sides keep sampling from the same distribution.
RL = Job(
    "grpo",
    learning_rate=1e-6,
    lora_rank=16,
    prompts_per_step=4,
    samples_per_prompt=8,
    max_new_tokens=64,
    temperature=1.0,
    kl_coef=0.05,
    update_epochs=1,
    minibatches=1,
)
PPO = replace(RL, command="ppo", prompts_per_step=16, samples_per_prompt=1, update_epochs=2, critic="shared")
EPOCH = Job("sft", epochs=1, learning_rate=1e-5, lora_rank=16, batch_size=8, max_length=1024)

WORKLOADS = {
    "grpo-short": ("math_prompts.jsonl", RL),
    "grpo-long": ("long_prompts.jsonl", RL),
    "ppo": ("math_prompts.jsonl", PPO),
    "ppo-separate": ("math_prompts.jsonl", replace(PPO, critic="separate")),
    "reward": ("qa_pairs.jsonl", replace(EPOCH, command="reward", lora_rank=0)),
    "dpo": ("qa_pairs.jsonl", replace(EPOCH, command="dpo")),
    "sft": ("demonstrations.jsonl", EPOCH),
    # Open-ended instructions, with room to finish: replies run from a few tokens to the limit.
    "sampling": ("instruction_pairs.jsonl", replace(RL, command="sample", max_new_tokens=256)),
}

# For a GPU, with randomly initialised models. Those hardly ever stop early, so both sides do equal work.
FUNCTION = f"{Path(__file__).resolve().with_name('reward_function.py')}:variety"
GPU = replace(RL, reward=FUNCTION, prompts_per_step=16, max_new_tokens=256)
UNEVEN = "grpo-gpu-uneven"  # one token id in 200 stops a completion
GPU_WORKLOADS = {
    "grpo-gpu": ("math_prompts.jsonl", GPU),
    "grpo-gpu-long": ("long_prompts.jsonl", GPU),
    "grpo-gpu-1024": ("math_prompts.jsonl", replace(GPU, max_new_tokens=1024)),
    UNEVEN: ("math_prompts.jsonl", replace(GPU, max_new_tokens=1024)),
    "ppo-gpu": ("math_prompts.jsonl", replace(PPO, prompts_per_step=128, max_new_tokens=256)),
    "reward-gpu": ("qa_pairs.jsonl", replace(EPOCH, command="reward", batch_size=64)),
}
