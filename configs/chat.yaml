# A chat assistant from preference data. Any local file can take a data set's place:
#   rlhf run --config chat --sft.data demonstrations.jsonl --reward.data pairs.jsonl --rl.data pairs.jsonl
# Sized for a GPU. On a CPU, add --steps 5 --eval.max-prompts 8 to try it.
model: HuggingFaceTB/SmolLM2-135M-Instruct
out: runs/chat
max_length: 1024
max_new_tokens: 256

sft:
  data: trl-lib/Capybara

reward:
  data: trl-lib/ultrafeedback_binarized

rl:
  algorithm: grpo
  data: trl-lib/ultrafeedback-prompt
  steps: 300
  prompts_per_step: 16
  kl_budget: 10
  no_stop_penalty: 1.0
