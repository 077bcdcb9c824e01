# GRPO teaches a small model to reach for a tool: it cannot multiply three-digit numbers in its head.
# The reward is for the right answer alone, and none is for calling.
model: HuggingFaceTB/SmolLM2-135M-Instruct
out: runs/tools
max_new_tokens: 48

sft:  # shows the form of a call, on smaller numbers, and in only one row of four
  data: ../data/product_demonstrations.jsonl
  held_out: 0
  epochs: 2
  batch_size: 8
  learning_rate: 1.0e-3

rl:
  algorithm: grpo
  data: ../data/products.jsonl
  tools: ../data/multiplication.py:multiply
  reward: ../data/multiplication.py:correct
  max_turns: 2
  steps: 15

eval:
  max_prompts: 64
