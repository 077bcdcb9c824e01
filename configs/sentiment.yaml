# The most reward for 3 nats: a long, slow run in which a public classifier rewards pleased endings.
algorithm: grpo
model: distilbert/distilgpt2
reward: distilbert/distilbert-base-uncased-finetuned-sst-2-english
data: ../data/openings.jsonl
out: runs/sentiment
max_new_tokens: 24
kl_budget: 3
steps: 230
eval_every: 230
prompts_per_step: 8
samples_per_prompt: 8
advantage_scale: none  # scaling would spend KL on openings that are already pleased
lora_rank: 4
learning_rate: 4.0e-4
