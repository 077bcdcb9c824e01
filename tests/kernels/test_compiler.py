"""The GPU's path for training: compiled kernels and flash attention. Without a GPU, stand-ins take their place."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from rlhf.kernels import private
from rlhf.models import Policy
from tests import tiny, without_a_gpu

ON_GPU = tiny.DEVICE.type == "cuda"


def gradient(policy, seed=0, rows=slice(None)):
    logprobs, entropies, _ = policy.read(tiny.transcripts(seed)[rows], 0.7, entropies=not policy.backbone.mode.folded)
    grads = torch.autograd.grad((logprobs + entropies).mean(), [*policy.weights.trainable.values()])
    return torch.cat([grad.to_dense().flatten() for grad in grads])


def load(folder, precision, lora_rank, **options):
    torch.manual_seed(0)
    policy = Policy.load(folder, tiny.compute(precision=precision, **options), lora_rank=lora_rank)
    tiny.disturb(policy.weights.trainable, 0.01)
    return policy


@pytest.mark.parametrize(("family", "precision", "lora_rank"), [("qwen3", "bf16", 4), ("gemma3_text", "fp32", 0)])
def test_the_gpus_kernels_give_the_plain_gradient_and_compile_once(model, family, precision, lora_rank, monkeypatch):
    folder, counter = model(family, **tiny.WIDE), CompileCounterWithBackend("aot_eager")
    plain = load(folder, "fp32", lora_rank, speedups=False)
    plain.backbone.mode.folded = bool(lora_rank)
    expected = gradient(plain)
    if not ON_GPU:
        without_a_gpu.take_the_gpus_path(monkeypatch, counter)
    policy = load(folder, precision, lora_rank)
    assert (gradient(policy) - expected).norm() < (0.03 if precision == "bf16" else 1e-4) * expected.norm()
    assert policy.backbone.mode.compiler.enabled and policy.head.compiler.enabled and not policy.backbone.switched_off
    compiled = counter.frame_count
    gradient(policy, 1, slice(1, 4))
    assert counter.frame_count == compiled and (ON_GPU or compiled >= 7)


def test_a_missing_compiler_and_an_old_card_cost_one_line_each(model, monkeypatch):
    def fail(*arguments, **options):
        raise RuntimeError("not here\nand much more")

    folder, said = model(**tiny.WIDE), []
    expected = gradient(load(folder, "fp32", 4))
    without_a_gpu.take_the_gpus_path(monkeypatch, fail)
    monkeypatch.setattr(private, "flash_attention", fail)
    policy = load(folder, "bf16", 4, say=said.append)
    assert sorted(line.split(" is off")[0] for line in said) == ["Compilation", "Flash attention"]
    assert all("\n" not in line for line in said)
    assert (gradient(policy) - expected).norm() < 0.03 * expected.norm()
