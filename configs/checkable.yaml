# GRPO on a reward that a program checks: does the reply follow the rule in its prompt?
model: HuggingFaceTB/SmolLM2-135M-Instruct
out: runs/checkable
max_new_tokens: 32

rl:
  algorithm: grpo
  data: ../data/instructions.jsonl
  reward: ../data/instruction_reward.py:follows_rule
  steps: 50

eval:
  max_prompts: 64
