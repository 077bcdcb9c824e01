"""Budgets on a GPU, tried on the `meta` device, whose tensors have sizes and no data."""

import weakref
from contextlib import suppress

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoConfig, AutoModelForCausalLM

from rlhf.data import Renderer, Transcript
from rlhf.errors import UserError
from rlhf.generation import Sampler
from rlhf.generation.decoder import Decoder, Kernels
from rlhf.generation.requests import Request, SamplingParams
from rlhf.generation.scheduler import Scheduler
from rlhf.models import Compute, Lora, Policy, Reference, memory, speedups
from rlhf.models.memory import Budget, Memory
from rlhf.train.update import ParameterGroup, Updater
from tests import tiny

META, GB = torch.device("meta"), 10**9
CUDA_CONTEXT = 1 * GB
QWEN_7B = {"hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28, "vocab_size": 152064}
QWEN_7B |= {"num_attention_heads": 28, "num_key_value_heads": 4}


class Card(TorchDispatchMode):
    """Counts the bytes of live meta tensors. Whatever the host reads from one says that a check has passed."""

    def __init__(self):
        super().__init__()
        self.live, self.used, self.peak = set(), CUDA_CONTEXT, 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        aten, kwargs = torch.ops.aten, kwargs or {}
        if any(isinstance(each, torch.Tensor) and each.is_meta for each in args[:1]):
            if operator in (aten._local_scalar_dense.default, aten.allclose.default):
                return operator is aten.allclose.default or torch.zeros((), dtype=args[0].dtype).item()
            if operator is aten._to_copy.default and kwargs.get("device") == torch.device("cpu"):
                return torch.zeros_like(args[0], device="cpu")
        result = operator(*args, **kwargs)
        for storage in (each.untyped_storage() for each in tree_leaves(result) if getattr(each, "is_meta", False)):
            if id(storage) not in self.live:
                self.live.add(id(storage))
                self.used += storage.nbytes()
                weakref.finalize(storage, self._free, id(storage), storage.nbytes())
        self.peak = max(self.peak, self.used)
        return result

    def _free(self, key, size):
        self.live.remove(key)
        self.used -= size


def grpo_step(size, monkeypatch):
    """16 prompts of 100 tokens with 8 completions of 256 each, uncompiled, on a card of `size` bytes."""
    card, random = Card(), np.random.default_rng(0)
    monkeypatch.setattr(memory, "free_bytes", lambda device: size - card.used)
    monkeypatch.delitem(speedups.GPU_KERNELS, "Compilation")
    monkeypatch.setattr(Sampler, "_excess", lambda self: 0.0)
    monkeypatch.setattr(Decoder, "going", lambda self: np.ones(self.capacity.rows + 1, bool))
    prompts = [tuple(random.integers(9000, size=100).tolist()) for _ in range(16)] * 8
    transcripts = [Transcript.of(ids, tuple(random.integers(9000, size=256).tolist())) for ids in prompts]
    with card:
        with META:
            model = AutoModelForCausalLM.from_config(AutoConfig.for_model("qwen2", **QWEN_7B), dtype=torch.bfloat16)
        frozen = model.eval().requires_grad_(False)
        policy = Policy(frozen, Renderer(tiny.tokenizer()), Compute(META, "bf16"), Lora(16))
        sampler, backbone = Sampler(policy), policy.backbone
        sampler.kernels = Kernels(lambda layer, queries, *_, **__: torch.empty_like(queries), lambda: None)
        sampler._token_bytes = 28 * 2 * 4 * 128 * 2  # as the check of decoding would have measured
        updater = Updater([ParameterGroup("model", policy.weights.trainable, 0.1)])
        requests = [Request(ids, 0, 256) for ids in sorted(prompts)]
        scheduler = Scheduler(
            decoder := sampler._decoder(requests, SamplingParams(1, frozenset()), sampler.budget.tokens)
        )
        for request in requests:
            scheduler.add(request)
        scheduler.step()
        with torch.no_grad():
            decoder.advance(np.arange(128), 1)
        if not backbone.memory.can_keep_cache(decoder.size):
            del scheduler, decoder
        batches = backbone.micro_batches([[each.ids] for each in transcripts])
        largest = [transcripts[index] for index in max(batches, key=len)]
        Reference(policy, adapter_off=True).logprobs(largest)
        policy.read(largest)[0].sum().backward()
    assert updater.parameters and not backbone.switched_off
    return card.peak, backbone


def test_lora_grpo_of_a_7b_model_fits_24_gb(monkeypatch):
    peak, backbone = grpo_step(24 * GB, monkeypatch)
    assert 15 * GB + CUDA_CONTEXT < peak < 24 * GB
    assert not backbone.mode.folded and backbone.budget.tokens > 400


def test_a_large_card_folds_lora_and_takes_larger_passes(monkeypatch):
    peak, backbone = grpo_step(80 * GB, monkeypatch)
    assert peak < 72 * GB and backbone.mode.folded and backbone.budget.tokens > 4000


@pytest.fixture
def card(monkeypatch):
    monkeypatch.setattr(memory, "free_bytes", lambda device: 100_000)
    return Memory(META, None, None, lambda message: None)


def failing(times):
    failures = iter(range(times))

    def work():
        if next(failures, None) is not None:
            raise torch.OutOfMemoryError

    return work


def test_budgets_leave_room_for_the_gradients_and_adam(card):
    card.add(model := torch.nn.Linear(50, 100, bias=False).requires_grad_(False), token_bytes=10)
    frozen = card.micro_batch.tokens, card.cache_budget(10).tokens
    card.add(model.requires_grad_(True), token_bytes=10)
    assert (card.micro_batch.tokens, card.cache_budget(10).tokens) == pytest.approx(np.multiply(frozen, 0.4), abs=1)


def test_running_out_of_memory_in_one_budget_leaves_the_other(card):
    card.add(model := torch.nn.Identity(), token_bytes=10)
    cache = card.cache_budget(10)
    before = card.micro_batch.tokens, cache.tokens
    cache.retry(failing(1))
    assert (card.micro_batch.tokens, cache.tokens) == (before[0], before[1] // 2)
    card.micro_batch.retry(failing(2))
    assert (card.micro_batch.tokens, cache.tokens) == (before[0] // 4, before[1] // 2) and model


def test_a_kept_cache_gives_way_to_the_update_before_the_micro_batch_shrinks(model, monkeypatch):
    policy = Policy.load(model(), tiny.compute())
    sampler, shared = Sampler(policy), policy.compute.memory
    monkeypatch.setattr(shared, "_caches_last", True)
    monkeypatch.setattr(shared, "_room", GB)
    sampler.sample([(5, 6)], [0], max_new_tokens=3)
    keys = weakref.ref(sampler._idle.cache.layers[0][0])
    shared.micro_batch.retry(failing(1))
    assert keys() is None and shared.micro_batch.tokens == 1024 and not shared.can_keep_cache(1)


def test_a_cache_that_does_not_fit_is_halved_and_the_completions_stay(model, monkeypatch):
    said, start = [], Decoder.start
    sampler = Sampler(Policy.load(model(), tiny.compute(say=said.append)))
    work = [(5, 6), (7,)] * 10, range(20)
    expected = [each.ids for each in sampler.sample(*work, max_new_tokens=10)]

    def cramped(self, *arguments):
        if self.capacity.slots > 120:
            raise torch.OutOfMemoryError
        start(self, *arguments)

    monkeypatch.setattr(Decoder, "start", cramped)
    assert [each.ids for each in sampler.sample(*work, max_new_tokens=10)] == expected
    assert said == ["Out of GPU memory: the KV cache now holds 115 tokens."]


def test_a_pass_that_ran_out_of_memory_leaves_nothing_behind(model):
    policy, stored = Policy.load(model("qwen3"), tiny.compute(), lora_rank=4), []
    policy.model.model.layers[1].self_attn.q_norm.register_forward_hook(lambda *_: failing(1)())
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda t: stored.append(weakref.ref(t := t.detach())) or t, id)
    with hooks, suppress(torch.OutOfMemoryError):
        policy.read(tiny.transcripts())
    assert stored and not any(each() is not None for each in stored)


def test_running_out_of_memory_on_the_smallest_budget_is_a_clear_error():
    with pytest.raises(UserError, match="out of GPU memory"):
        Budget(1024, "a micro-batch").retry(failing(99))
