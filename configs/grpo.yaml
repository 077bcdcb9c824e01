# GRPO alone: a public sentiment classifier rewards pleased endings.
algorithm: grpo
model: distilbert/distilgpt2
reward: distilbert/distilbert-base-uncased-finetuned-sst-2-english
data: ../data/openings.jsonl
out: runs/grpo
steps: 50
max_new_tokens: 24
learning_rate: 2.0e-3
