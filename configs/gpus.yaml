# GRPO on several GPUs. The batch is global, so the same settings give the same run on any number of them:
#   accelerate launch --multi_gpu -m rlhf grpo --config gpus
algorithm: grpo
model: HuggingFaceTB/SmolLM2-360M-Instruct
data: ../data/instructions.jsonl
reward: ../data/instruction_reward.py:follows_rule
out: runs/gpus
steps: 100
prompts_per_step: 32
samples_per_prompt: 8
max_new_tokens: 64
