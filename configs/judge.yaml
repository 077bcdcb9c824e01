# Learning from a model's feedback. A chat model with a rubric labels pairs, a reward model learns its taste, and RL
# follows that. A sentiment classifier that took no part in any of it gives the verdict.
model: distilbert/distilgpt2
out: runs/judge
max_new_tokens: 24
held_out: 0.25

sft:  # as many pleased endings as displeased ones
  data: ../data/reviews.jsonl
  held_out: 0
  epochs: 4
  learning_rate: 1.0e-3

pairs:
  data: ../data/openings.jsonl
  reward: ../data/pleased.yaml
  max_prompts: 100
  min_gap: 0.05

reward:
  batch_size: 24

rl:
  algorithm: grpo
  data: ../data/openings.jsonl
  steps: 20
  prompts_per_step: 16
  kl_budget: 3

eval:
  judge: distilbert/distilbert-base-uncased-finetuned-sst-2-english
  max_prompts: 48
