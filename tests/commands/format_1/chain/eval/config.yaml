data: /FOLDER/rows.jsonl
split: null
columns: {}
max_length: null
seed: 0
precision: auto
micro_batch_tokens: null
trust_remote_code: false
out: /FOLDER/chain/eval
max_new_tokens: 4
temperature: 1.0
reward:
- /FOLDER/rewards.py:first_token
reward_weight: []
reward_label: []
judge: null
model:
- /FOLDER/chain/rl/model
reference: /FOLDER/base
max_prompts: 2
samples_per_prompt: 1
text: null
