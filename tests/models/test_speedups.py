"""Each speed-up gives the model's own results, or is switched off with one line."""

import pytest
import torch
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm

from rlhf.errors import UserError
from rlhf.generation import Sampler
from rlhf.kernels import norm, paged_attention, private
from rlhf.models import Policy, Reference, preparation
from rlhf.models.projection import Projection
from tests import tiny
from tests.tiny import WIDE


def load(folder, precision="fp32", lora_rank=4, **options):
    said = []
    return Policy.load(folder, tiny.compute(precision=precision, say=said.append, **options), lora_rank=lora_rank), said


def assert_stock_results(policy, folder):
    transcript = tiny.transcripts()[1]
    expected = tiny.stock_logprobs(tiny.stock(folder), transcript)
    torch.testing.assert_close(policy.read([transcript])[0], expected, atol=1e-4, rtol=1e-4)


def test_joined_layers_that_are_given_different_inputs_each_read_their_own(model):
    ours, stock = load(model())[0].model.model.layers[0].mlp, tiny.stock(model()).model.layers[0].mlp
    first, second = torch.randn(2, 1, 3, 32, device=tiny.DEVICE)
    torch.testing.assert_close(*[(m.gate_proj(first), m.up_proj(second), m.gate_proj(second)) for m in (ours, stock)])


@pytest.mark.parametrize("family", ["llama", "gemma2", "phi3"])
def test_a_gated_mlp_stores_two_wide_tensors_for_the_backward_pass(model, family):
    mlp, stored = load(model(family))[0].model.model.layers[0].mlp, []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: stored.append(tensor.numel()) or tensor, lambda t: t):
        mlp(torch.randn(1, 10, 32, device=tiny.DEVICE))
    assert sum(stored) == 10 * (32 + 2 * 48)


def clamped_mlp(self, states):
    return self.down_proj(self.act_fn(self.gate_proj(states)) * self.up_proj(states).clamp(max=1.5))


def clamped_norm(self, states, stock=LlamaRMSNorm.forward):
    return stock(self, states).clamp(max=2.5)


@pytest.mark.parametrize(("owner", "forward"), [(LlamaMLP, clamped_mlp), (LlamaRMSNorm, clamped_norm)])
def test_a_module_with_a_clamp_of_its_own_is_left_alone(model, owner, forward, monkeypatch):
    monkeypatch.setattr(owner, "forward", forward)
    policy, said = load(model())
    assert not said
    assert_stock_results(policy, model())


def test_pruning_that_changes_the_results_is_undone(model, monkeypatch):
    forward = LlamaMLP.forward
    odd = (1, 43)  # tokens: in the trial that would fuse this MLP, and those of the probe that are read
    monkeypatch.setattr(LlamaMLP, "forward", lambda self, states: forward(self, states) * (states.shape[1] not in odd))
    policy, said = load(model())
    assert set(policy.backbone.switched_off) == {"Pruning of the last layer"} and len(said) == 1
    assert_stock_results(policy, model())


def test_a_kernel_with_a_wrong_gradient_is_switched_off_for_training_alone(model, monkeypatch):
    backward = norm._backward
    monkeypatch.setattr(norm, "_backward", lambda grad, *rest: backward(1.2 * grad, *rest))
    assert not load(model(), lora_rank=None)[1]
    (line,) = load(model())[1]
    assert line.startswith("The fused norm is off") and line.endswith("it changes the results.")


def test_a_kernel_that_is_wrong_in_bf16_alone_is_caught_when_bf16_was_asked_for(model, monkeypatch, tmp_path):
    part = Projection.part

    def faulty(self, index, inputs):
        return part(self, index, inputs) * (1 + (self.mode.dtype == torch.bfloat16 and self.mode.keeps_copies))

    folder = tiny.in_bf16(model(**WIDE), tmp_path)
    monkeypatch.setattr(Projection, "part", faulty)
    policy = load(folder, "bf16")[0]
    assert set(policy.backbone.switched_off) == {"Joining of linear layers"}
    expected = tiny.stock_logprobs(tiny.stock(folder).float(), transcript := tiny.transcripts()[1])
    assert (policy.read([transcript])[0] - expected).abs().mean() < 0.02


@pytest.mark.skipif(tiny.DEVICE.type != "cpu" or not private.HAS_ONEDNN, reason="oneDNN is used on x86 CPUs only")
def test_weights_that_were_released_come_back_if_their_new_layout_fails(model, monkeypatch):
    linear = private.onednn_linear
    monkeypatch.setattr(
        private, "onednn_linear", lambda x, w, b: linear(x, w, b) * (1 + (w.shape[0] == 1024 and w.is_mkldnn))
    )
    policy, _ = load(model(**WIDE), lora_rank=None)
    assert set(policy.backbone.switched_off) == {"Prepacking of weights"}
    assert_stock_results(policy, model(**WIDE))


def test_decoding_that_is_wrong_gives_way_to_generate(model, monkeypatch):
    attend = paged_attention.masked_attention
    monkeypatch.setattr(paged_attention, "masked_attention", lambda *arguments: 1.1 * attend(*arguments))
    monkeypatch.setattr("rlhf.models.Compute.on_gpu", False)  # Triton would take the plain form's place
    policy, said = load(model())
    (reply,) = Sampler(policy).sample([(5, 6, 7)], [0], max_new_tokens=9)
    assert len(said) == 1 and said[0].startswith("The paged KV cache is off") and policy.backbone.shares_prefixes
    expected = policy.logprobs([tiny.Transcript.of((5, 6, 7), reply.ids)])[0]
    torch.testing.assert_close(reply.logprobs, expected, atol=1e-4, rtol=1e-4)


def test_a_model_that_is_wrong_with_no_speedup_at_all_is_refused(model, monkeypatch):
    multiply = Projection.multiply
    monkeypatch.setattr(Projection, "multiply", lambda *arguments: 1.5 * multiply(*arguments))
    with pytest.raises(UserError, match="not supported: its results differ"):
        load(model())


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_one_setting_switches_all_speedups_off_and_changes_no_result(model, lora_rank):
    results = []
    for speedups in (True, False):
        torch.manual_seed(0)
        policy, said = load(model("qwen2"), lora_rank=lora_rank, speedups=speedups)
        tiny.disturb(policy.weights.trainable)
        sampler, backbone = Sampler(policy), policy.backbone
        patched = "forward" in vars(backbone.body.norm)
        assert {backbone.shares_prefixes, sampler.paged, sampler.padding, patched} == {speedups} and not said
        replies = sampler.sample([(5, 6), (7,)], [0, 1], max_new_tokens=9)
        grads = torch.autograd.grad(policy.read(tiny.transcripts())[0].mean(), [*policy.weights.trainable.values()])
        results.append(([each.ids for each in replies], [grad.to_dense() for grad in grads]))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("rank", [None, 4])
def test_a_model_that_is_too_far_off_in_bf16_runs_as_if_fp32_had_been_asked_for(model, rank, tmp_path, monkeypatch):
    folder = tiny.in_bf16(model(hidden_size=256), tmp_path)
    monkeypatch.setattr("rlhf.models.compute.has_bf16", lambda device: True)
    monkeypatch.setattr(preparation, "_CLOSE", 0.0)
    (tried, said), (asked, _) = load(folder, "auto", rank), load(folder, "fp32", rank)
    assert {weight.dtype for weight in tried.model.parameters()} == {torch.float32}
    assert len(said) == 1 and said[0].startswith("bf16 is off")
    assert all(map(torch.equal, tried.logprobs(tiny.transcripts()), asked.logprobs(tiny.transcripts())))

    insisted, said = load(folder, "bf16", rank)
    assert insisted.backbone.mode.dtype == torch.bfloat16 and "in bf16 as asked, though" in said[0]
    monkeypatch.setattr(preparation, "_USABLE", 0.0)
    assert load(folder, "bf16", rank)[0].backbone.mode.dtype == torch.float32


@pytest.mark.parametrize("family", ["llama", "gpt_neox"])
def test_a_reference_that_released_its_weights_still_scores_and_pulls_the_policy_back(model, family):
    folder = model(family, **WIDE)
    policy, frozen = load(folder, lora_rank=0)[0], load(folder, lora_rank=None)[0]
    if tiny.DEVICE.type == "cpu" and private.HAS_ONEDNN:
        assert not frozen.backbone.layers[-1].weight.numel()
    torch.testing.assert_close(frozen.logprobs(tiny.transcripts()), policy.logprobs(tiny.transcripts()))
    tiny.disturb(policy.weights.trainable)
    Reference(frozen, adapter_off=False).pull(policy, 0.0)
    torch.testing.assert_close(policy.model.state_dict(), tiny.stock(folder).state_dict())


@pytest.mark.parametrize("speedups", [True, False])
@pytest.mark.parametrize("lora_rank", [0, 4])
def test_bf16_gradients_point_where_fp32_ones_do(model, lora_rank, speedups):
    folder, gradients = model("qwen2", **WIDE), []
    for precision in ("fp32", "bf16"):
        torch.manual_seed(0)
        policy = load(folder, precision, lora_rank, speedups=speedups)[0]
        tiny.disturb(policy.weights.trainable, 0.01)
        grads = torch.autograd.grad(policy.read(tiny.transcripts())[0].sum(), [*policy.weights.trainable.values()])
        gradients.append([grad.to_dense() for grad in grads])
    assert max(float((ours - exact).norm() / exact.norm()) for exact, ours in zip(*gradients, strict=True)) < 0.05
