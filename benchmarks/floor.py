"""The least time a job could take: its linear layers' arithmetic, prompts shared, at the machine's peak.

On a GPU, decoding is bound by memory instead: each step reads the weights and the cache once.
"""

import os
import platform
import time
from dataclasses import dataclass
from importlib.metadata import version

from job import Job


@dataclass(frozen=True)
class Machine:
    device: str
    description: str
    flops: float
    """The fastest matrix product measured, in operations a second."""
    bandwidth: float
    """Of a copy, in bytes read and written a second."""


def measure_machine(precision: str) -> Machine:
    import torch

    device = "cuda" if torch.cuda.is_available() else "cpu"
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    size = 8192 if device == "cuda" else 2048
    inputs, weight = torch.randn(2, size, size, device=device, dtype=dtype)
    kernels = [lambda: torch.nn.functional.linear(inputs, weight)]
    onednn = torch.backends.mkldnn.is_available() and (
        precision == "fp32" or torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )
    if device == "cpu" and onednn:  # on some CPUs oneDNN is twice as fast as the default BLAS
        kernels.append(lambda: torch.ops.mkldnn._linear_pointwise(inputs, weight, None, "none", [], ""))

    def seconds(kernel) -> float:
        start = time.perf_counter()
        kernel()[0, 0].item()  # reading a result waits for the device
        return time.perf_counter() - start

    best = min(seconds(kernel) for kernel in kernels for _ in range(10))
    source, target = torch.zeros(2, size * 4, size, device=device, dtype=dtype)
    bandwidth = 2 * source.nbytes / min(seconds(lambda: target.copy_(source)) for _ in range(10))
    hardware = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
    hardware += f", {torch.get_num_threads()} threads of {os.cpu_count()}"
    hardware += f", {torch.cuda.get_device_name()}" if device == "cuda" else ""
    versions = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers", "peft"))
    return Machine(device, f"{hardware}; {versions}", 2 * size**3 / best, bandwidth)


@dataclass(frozen=True)
class Weights:
    """How many weights a token is multiplied by."""

    trunk: int
    head: int
    cache: int
    """Numbers that the KV cache holds for a token."""


def count_weights(name: str) -> Weights:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM
    from transformers.pytorch_utils import Conv1D

    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(name))
    layers = [layer for layer in model.base_model.modules() if isinstance(layer, torch.nn.Linear | Conv1D)]
    config, heads = model.config, model.config.num_attention_heads
    size = getattr(config, "head_dim", None) or config.hidden_size // heads
    cache = 2 * config.num_hidden_layers * getattr(config, "num_key_value_heads", heads) * size
    return Weights(sum(layer.weight.numel() for layer in layers), model.get_output_embeddings().weight.numel(), cache)


def floor_seconds(job: Job, machine: Machine, weights: Weights, prompt_tokens: float, reply_tokens: float) -> float:
    seconds = operations(job, weights, prompt_tokens, reply_tokens) / machine.flops
    if machine.device == "cuda" and job.samples:
        steps, count = reply_tokens / job.rows_per_step, weights.trunk + weights.head
        read = steps * (count + weights.cache * (prompt_tokens + reply_tokens / 2))
        itemsize = 2 if job.precision == "bf16" else 4
        seconds += max(0.0, itemsize * read / machine.bandwidth - 2 * count * reply_tokens / machine.flops)
    return seconds


def operations(job: Job, weights: Weights, prompt_tokens: float, reply_tokens: float) -> float:
    """Arithmetic for one RL step or one epoch. Attention and the adapters' own products are left out."""
    scorer = 2 * weights.trunk * (prompt_tokens + reply_tokens)
    policy = scorer + 2 * weights.head * reply_tokens
    training = 2 if job.lora_rank else 3  # frozen weights need no gradient of their own
    match job.command:
        case "sample":
            return policy
        case "sft":
            return training * policy
        case "dpo":
            return (1 + training) * policy
        case "reward":
            return training * scorer
    updates = job.update_epochs * training
    critic = (1 + updates) * scorer if job.critic == "separate" else 0
    reward = 0 if ".py:" in (job.reward or "") else scorer
    return (2 + updates) * policy + reward + critic  # sampling, reference and updates; the reward; the critic
