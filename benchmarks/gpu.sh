#!/usr/bin/env bash
# On a machine with CUDA: the tests, then GRPO and PPO beside TRL on randomly initialised models.
# Usage: benchmarks/gpu.sh DATA_DIR PYTHON_WITH_TRL_1_12 MODEL...
# Each MODEL is a Hub name, or a folder that need hold only a config and a tokenizer.
set -euo pipefail
cd "$(dirname "$0")/.."
data=$1 ppo_python=$2
shift 2

python -c 'import torch; assert torch.cuda.is_available(), "no CUDA device"'
python -m pytest -q tests/engine tests/train tests/rewards tests/stages/test_online.py tests/stages/test_supervised.py
for model in "$@"; do
  python benchmarks/speed.py grpo-short ppo --data "$data" --model "$model" --random-weights --precision bf16 \
    --ppo-python "$ppo_python" --set prompts_per_step=16 --set samples_per_prompt=8 --set max_new_tokens=256
done
