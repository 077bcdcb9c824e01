# Teaches a small model to finish reviews on a pleased note, through the whole RLHF pipeline.
# RL sees only the learned reward model. The classifier labels the pairs and also judges at the end, so its verdict
# shows that its own taste was learned, and is no second opinion.
model: distilbert/distilgpt2
out: runs/quickstart
max_new_tokens: 24
held_out: 0.25

sft:  # as many pleased endings as displeased ones
  data: ../data/reviews.jsonl
  held_out: 0
  epochs: 4
  learning_rate: 1.0e-3

pairs:
  data: ../data/openings.jsonl
  reward: distilbert/distilbert-base-uncased-finetuned-sst-2-english
  min_gap: 0.5

reward:
  batch_size: 24

rl:
  algorithm: grpo
  data: ../data/openings.jsonl
  steps: 50
  prompts_per_step: 16
  kl_budget: 3

eval:
  judge: distilbert/distilbert-base-uncased-finetuned-sst-2-english
  max_prompts: 96
