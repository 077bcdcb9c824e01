"""The types that weights are loaded, trained and exported in."""

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from rlhf.kernels.rounding import rounded
from rlhf.models import Policy
from rlhf.models.memory import Memory
from tests import tiny

BF16 = tiny.compute(precision="bf16")


def stored_as(dtype, source, folder):
    AutoModelForCausalLM.from_pretrained(source).to(dtype).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_rounding_is_right_on_average_and_leaves_exact_values_alone(dtype):
    exact = (0.02 * torch.randn(300, 300, device=tiny.DEVICE)).to(dtype)
    assert torch.equal(rounded(exact.float(), dtype), exact)
    change = rounded(exact.float() + 2e-6, dtype).float() - exact
    assert float(change.mean()) == pytest.approx(2e-6, rel=0.15)


def test_frozen_matrices_stay_in_their_files_type_and_are_stored_once(model, tmp_path):
    policy = Policy.load(tiny.in_bf16(model(), tmp_path), BF16, lora_rank=4)
    frozen = [weight for weight in policy.model.parameters() if not weight.requires_grad]
    assert {weight.dtype for weight in frozen if weight.dim() == 2} == {torch.bfloat16}
    assert {weight.dtype for weight in policy.weights.trainable.values()} == {torch.float32}
    for projection in policy.backbone.projections.values():
        storages = {each.untyped_storage().data_ptr() for each in (projection.plain(), *projection.weights)}
        assert len(storages) == 1


def test_a_config_that_is_wrong_about_the_type_costs_no_precision(model, tmp_path):
    folder = stored_as(torch.float32, model(), tmp_path)
    (tmp_path / "config.json").write_text((tmp_path / "config.json").read_text().replace("float32", "bfloat16"))
    embeddings = Policy.load(folder, BF16).model.get_input_embeddings().weight
    assert torch.equal(embeddings, tiny.stock(model()).get_input_embeddings().weight)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("lora_rank", [0, 4])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_an_untrained_model_is_exported_as_it_came(model, family, lora_rank, precision, tmp_path):
    folder = tiny.in_bf16(model(family), tmp_path / "base")
    Policy.load(folder, tiny.compute(precision=precision), lora_rank=lora_rank).save(tmp_path / "out")
    torch.testing.assert_close(
        *(load_file(tmp_path / each / "model.safetensors") for each in ("base", "out")), atol=0, rtol=0
    )
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "out").dtype == torch.bfloat16


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("lora_rank", [0, 4])
@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16, torch.float32])
def test_updates_far_below_a_bf16_step_survive_being_served_in_bf16(model, stored, lora_rank, precision, tmp_path):
    folder = stored_as(stored, model(hidden_size=256, intermediate_size=2048), tmp_path / "base")
    policy = Policy.load(folder, tiny.compute(precision=precision), lora_rank=lora_rank)
    policy.save(tmp_path / "before")
    layer = policy.backbone.layers[-1]
    start = layer.value(torch.float32, adapter=True).clone()
    tiny.disturb({"": (layer.factors or [layer.weight])[-1]}, 3e-4 if lora_rank else 3e-5)
    policy.save(tmp_path / "after")
    before, after = (tiny.stock(tmp_path / each) for each in ("before", "after"))
    assert after.dtype == stored
    served = [each.bfloat16().model.layers[-1].mlp.down_proj.weight.detach().float() for each in (before, after)]
    change = (layer.value(torch.float32, adapter=True) - start).detach()
    assert float(((served[1] - served[0]) * change).sum() / change.square().sum()) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize(("lora_rank", "folded"), [(0, False), (4, True), (4, False)])
def test_updates_far_below_a_bf16_step_still_reach_the_forward_pass(model, lora_rank, folded, tmp_path, monkeypatch):
    monkeypatch.setattr(Memory, "can_fold", lambda self, size: folded)
    policy = Policy.load(
        tiny.in_bf16(model(hidden_size=128, intermediate_size=512), tmp_path), BF16, lora_rank=lora_rank
    )
    module, layer = policy.model.model.layers[-1].mlp.down_proj, policy.backbone.layers[-1]
    inputs = torch.randn(2000, 512, device=tiny.DEVICE).bfloat16()
    with torch.no_grad():
        before, start = module(inputs).float(), layer.weight.float().clone()
        tiny.disturb({"": (layer.factors or [layer.weight])[-1]}, 3e-4 if lora_rank else 3e-5)
        policy.backbone.refresh()
        change, seen = inputs.float() @ (layer.value(torch.float32, adapter=True) - start).T, module(inputs) - before
    assert float((seen * change).sum() / change.square().sum()) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_the_export_holds_the_very_matrices_that_training_multiplied_by(model, family, tmp_path):
    policy = Policy.load(tiny.in_bf16(model(family), tmp_path / "base"), BF16, lora_rank=4)
    tiny.disturb(policy.weights.trainable)
    policy.save(tmp_path / "out")
    exported = Policy.load(str(tmp_path / "out"), BF16, lora_rank=4)
    assert all(map(torch.equal, policy.logprobs(tiny.transcripts()), exported.logprobs(tiny.transcripts())))
