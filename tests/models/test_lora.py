"""LoRA trains the layers that peft would, new or continued, and is written in any type."""

import json

import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForSequenceClassification

from rlhf.errors import UserError
from rlhf.models import Lora, Policy, Reference, RewardModel
from rlhf.models.memory import Memory
from tests import tiny
from tests.models.test_adapters import IDS, TRANSCRIPT, adapt
from tests.models.test_policy import assert_same, gradients, trained, weighted

CONTINUED = Lora(16, continues=True)


def assert_trains_as(policy, oracle):
    ours = policy.read(tiny.transcripts())[0]
    theirs = torch.cat([tiny.stock_logprobs(oracle, each) for each in tiny.transcripts()])
    torch.testing.assert_close(ours, theirs, atol=2e-4, rtol=2e-4)
    expected = gradients(weighted(theirs), trained(oracle.get_base_model()))
    assert_same(gradients(weighted(ours), trained(policy.model)), expected)


@pytest.mark.parametrize(
    ("family", "targets", "folded"),
    [
        ("llama", ["q_proj", "v_proj"], True),
        ("qwen2", ["q_proj", "v_proj", "up_proj"], False),
        ("llama", r".*\.1\.mlp\.(gate|down)_proj", True),
        ("gpt2", ["attn.c_proj"], False),
        ("llama", None, False),
    ],
)
def test_alpha_and_targets_give_pefts_values_and_gradients(model, family, targets, folded, monkeypatch):
    monkeypatch.setattr(Memory, "can_fold", lambda self, size: folded)
    policy = Policy.load(model(family), tiny.compute(), lora=Lora(4, 3, targets or "peft-default"))
    config = peft.LoraConfig(r=4, lora_alpha=3, target_modules=targets, fan_in_fan_out=family == "gpt2")
    oracle = peft.get_peft_model(tiny.stock(model(family)), config).eval()
    tiny.disturb(policy.weights.trainable)
    assert not oracle.get_base_model().load_state_dict(policy.weights.trainable, strict=False).unexpected_keys
    assert not policy.backbone.switched_off
    assert_trains_as(policy, oracle)


@pytest.mark.parametrize(
    ("targets", "cause"),
    [
        (["q_proj", "query"], "'query' matches no layer .* q_proj, k_proj, v_proj"),
        (["lm_head"], "matches lm_head, which LoRA cannot"),
        (".*(q_proj|embed_tokens)", "matches model.embed_tokens, which LoRA cannot"),
        ("(q_proj", "neither a name nor a regular expression"),
    ],
)
def test_a_target_that_cannot_be_adapted_is_refused(model, targets, cause):
    with pytest.raises(UserError, match=cause):
        Policy.load(model(), tiny.compute(), lora=Lora(4, targets=targets))


@pytest.mark.parametrize(
    "options",
    [
        {"targets": ["q_proj", "v_proj"], "use_rslora": True, "lora_dropout": 0.5},
        {"targets": "all-linear", "rank_pattern": {"k_proj": 2}, "alpha_pattern": {"k_proj": 4}},
        {"trainable_token_indices": [*TRANSCRIPT.ids[:3]]},
    ],
    ids=lambda options: "-".join(options),
)
def test_a_continued_adapter_trains_as_in_peft_and_loads_on_its_base(model, options, tmp_path):
    oracle = adapt(model(), tmp_path / "lora", **options)
    policy = Policy.load(str(tmp_path / "lora"), tiny.compute(), lora=CONTINUED)
    assert not policy.backbone.switched_off
    assert_trains_as(policy, oracle)
    tiny.disturb(policy.weights.trainable)
    policy.weights.save_adapter(tmp_path / "adapter")
    policy.save(tmp_path / "merged")
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter").to(tiny.DEVICE)
    for exported in (adapted, tiny.stock(tmp_path / "merged")):
        expected = tiny.stock_logprobs(exported, TRANSCRIPT)
        torch.testing.assert_close(policy.read([TRANSCRIPT])[0], expected, atol=2e-4, rtol=2e-4)


def test_a_continued_adapter_learns_new_chat_tokens(model, tmp_path):
    adapt(model(), tmp_path / "lora")
    (template := tmp_path / "chat.jinja").write_text(tiny.TEMPLATE.replace("<end>", "<|over|>"))
    options = {"lora": CONTINUED, "train_fresh_tokens": True}
    policy = Policy.load(str(tmp_path / "lora"), tiny.compute(), chat_template=str(template), **options)
    assert any("trainable_tokens" in name for name in policy.weights.trainable)
    tiny.disturb(policy.weights.trainable)
    policy.weights.save_adapter(tmp_path / "adapter")
    policy.renderer.save(tmp_path / "adapter")
    again = Policy.load(str(tmp_path / "adapter"), tiny.compute(), **options)
    torch.testing.assert_close(again.logprobs([TRANSCRIPT]), policy.logprobs([TRANSCRIPT]))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"use_dora": True}, "use_dora=True"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights='pissa'"),
        ({"modules_to_save": ["norm"]}, r"holds the weight model\..*norm"),
        ({"targets": ["lm_head"]}, "lm_head"),
        (None, "not a peft adapter"),
    ],
)
def test_an_adapter_that_cannot_be_continued_is_refused(model, options, cause, tmp_path):
    if options:
        adapt(model(), tmp_path, **options)
    with pytest.raises(UserError, match=cause):
        Policy.load(str(tmp_path) if options else model(), tiny.compute(), lora=CONTINUED)


@pytest.mark.parametrize(("family", "target"), [("llama", "q_proj"), ("roberta", "dense")])
def test_a_reward_models_adapter_is_continued_with_its_head(model, family, target, tmp_path):
    base = AutoModelForSequenceClassification.from_pretrained(model(family, labels=["score"]))
    oracle = adapt(base, tmp_path, [target], "SEQ_CLS")
    reward_model = RewardModel.load(str(tmp_path), tiny.compute(), lora=CONTINUED)
    torch.testing.assert_close(reward_model.read([TRANSCRIPT.ids]), oracle(IDS).logits, atol=2e-4, rtol=2e-4)
    assert [len(each) for name, each in reward_model.weights.trainable.items() if "lora_A" in name][:2] == [4, 4]


def test_an_adapter_that_would_load_as_another_model_is_not_written(model, tmp_path):
    adapt(model(), tmp_path / "lora")
    for kind, name in [(Policy, str(tmp_path / "lora")), (RewardModel, model())]:
        kind.load(name, tiny.compute(), lora=Lora(2)).weights.save_adapter(tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("lora", [Lora(0), Lora(2), CONTINUED], ids=["all", "new", "continued"])
def test_the_reference_is_the_start_and_pulls_back_to_it(model, lora, precision, tmp_path):
    adapt(model(), tmp_path)
    (template := tmp_path / "chat.jinja").write_text(tiny.TEMPLATE.replace("<end>", "<|over|>"))
    compute, transcripts = tiny.compute(precision=precision), tiny.transcripts()
    policy = Policy.load(str(tmp_path), compute, lora=lora, chat_template=str(template))
    start = policy.logprobs(transcripts)
    tiny.disturb(policy.weights.trainable)
    reference = Reference.of_start(policy, str(tmp_path), compute)
    assert all(map(torch.equal, reference.logprobs(transcripts), start))
    assert not torch.allclose(policy.logprobs(transcripts)[1], start[1], atol=0.01)
    reference.pull(policy, 0.0)
    torch.testing.assert_close(policy.logprobs(transcripts), start)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_an_export_takes_the_chosen_type_and_keeps_small_updates(model, dtype, tmp_path):
    policy = Policy.load(model(), tiny.compute(), lora=Lora(4))
    tiny.disturb(policy.weights.trainable)
    for folder, chosen in [("exact", None), ("chosen", dtype)]:
        policy.save(tmp_path / folder, chosen)
        policy.weights.save_adapter(tmp_path / folder / "adapter", chosen)
    assert json.loads((tmp_path / "chosen" / "config.json").read_text())["dtype"] == str(dtype).removeprefix("torch.")
    for file in ("model.safetensors", "adapter/adapter_model.safetensors"):
        exact, chosen = (load_file(tmp_path / folder / file) for folder in ("exact", "chosen"))
        assert {each.dtype for each in chosen.values()} == {dtype}
        torch.testing.assert_close(chosen, exact, rtol=torch.finfo(dtype).eps, atol=1e-7, check_dtype=False)
        assert any(not torch.equal(chosen[name], exact[name].to(dtype)) for name in exact)  # not to the nearest
