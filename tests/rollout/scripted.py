"""Tiny models under real chat templates, which say what a script tells them to. Their log-probs stay their own."""

import json
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch

from rlhf.data import Prompt
from rlhf.generation.requests import Request, SamplingParams
from rlhf.rollout import Interaction, Task, rollout
from tests import tiny

_CHATML = ["<|im_end|>", "<|im_start|>"]
CONTROL_TOKENS = {  # the first ends a turn
    "qwen2_5": [*_CHATML, "<tool_call>", "</tool_call>"],
    "qwen3": _CHATML,
    "llama3_2": ["<|eot_id|>", "<|start_header_id|>", "<|end_header_id|>"],
    "smollm2": _CHATML,
}


def save(folder, template, family="llama"):
    tokenizer = tiny.tokenizer(merges=True, bos=template == "llama3_2")
    tokenizer.add_tokens(CONTROL_TOKENS[template], special_tokens=True)
    tokenizer.eos_token = CONTROL_TOKENS[template][0]
    tokenizer.chat_template = (Path(find_spec("trl").origin).parent / f"chat_templates/{template}.jinja").read_text()
    tiny.save(folder, family, stops=[tokenizer.eos_token_id], vocab_size=len(tokenizer), max_position_embeddings=2048)
    tokenizer.save_pretrained(folder)
    return str(folder)


def call(template, name, **arguments):
    """A call as models with this template write it."""
    if template == "llama3_2":
        return json.dumps({"name": name, "parameters": arguments})
    space = "" if template == "smollm2" else "\n"
    return f"<tool_call>{space}{json.dumps({'name': name, 'arguments': arguments})}{space}</tool_call>"


def speak(monkeypatch, tokenizer, script, group_seed=1):
    """`script(sample, turn)` gives a turn's text or ids, and a stop token follows. A group's seed has that length."""

    def uniforms(request):
        if isinstance(request.seed, int):  # the check at load
            return np.full(request.max_new_tokens, 5, np.float32)
        said = script(*(*request.seed, 0)[group_seed:][:2])
        ids = tokenizer.encode(said, add_special_tokens=False) if isinstance(said, str) else said
        return np.resize([*ids, tokenizer.eos_token_id], request.max_new_tokens).astype(np.float32)

    def choose(params, head, hidden, uniforms):
        tokens = uniforms.long()
        return tokens, head.logits(hidden, 1.0).log_softmax(-1)[torch.arange(len(tokens)), tokens]

    monkeypatch.setattr(Request, "uniforms", uniforms)
    monkeypatch.setattr(SamplingParams, "choose", choose)


def interaction(tools=(), environment_factory=None, **options):
    limits = {"max_turns": 16, "max_episode_tokens": 4096, "timeout": 60, "concurrent_calls": 64}
    return Interaction(tools, environment_factory, **limits | options)


def play(sampler, *, samples=1, reward=None, max_new_tokens=160, prompt=None, stop=(), **options):
    prompts = sampler.policy.renderer.encode_prompts([prompt or Prompt("Go.")], 2000).items
    task = Task(reward, max_new_tokens, stop=stop, interaction=interaction(**options))
    return rollout(sampler, task, prompts, [(0,)], samples)[0]
