"""A policy or reward model gives what transformers gives, with every weight accounted for, or is refused."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from rlhf.data import Demonstration, Prompt
from rlhf.errors import UserError
from rlhf.models import Policy, Reference, RewardModel
from tests import tiny

TRUSTING = tiny.compute(trust_remote_code=True)
KINDS = {
    "bos": {"text": {"bos": True}},
    "merges": {"family": "gpt2", "text": {"merges": True}},
    "pad is eos": {"text": {"pad": "<eos>"}},
    "no pad": {"text": {"pad": None}},
    "gemma3": {"family": "gemma3"},
    "qwen3_5": {"family": "qwen3_5"},
    "remote": {"remote": True},
    "wide": tiny.WIDE,
}
PROMPT, REPLIES = "Say the word:", [" good!!", " the other one, then"]


def changed(source, folder, added=None, without=None):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    weights = load_file(path := folder / "model.safetensors") | (added or {})
    save_file({key: weight for key, weight in weights.items() if key != without}, path, {"format": "pt"})
    return str(folder)


@pytest.mark.parametrize("kind", KINDS)
def test_a_policy_and_its_export_give_what_transformers_gives(model, kind, tmp_path):
    policy = Policy.load(folder := model(**KINDS[kind]), TRUSTING, lora_rank=2)
    transcripts = policy.renderer.encode_demonstrations([Demonstration(Prompt(PROMPT), r) for r in REPLIES], 99).items
    assert list(transcripts[0].ids) == [*AutoTokenizer.from_pretrained(folder)(PROMPT + REPLIES[0]).input_ids, 0]
    for name in (folder, tmp_path):
        stock = AutoModelForCausalLM.from_pretrained(name, trust_remote_code=True).to(tiny.DEVICE)
        expected = [tiny.stock_logprobs(stock, each).cpu() for each in transcripts]
        torch.testing.assert_close(policy.logprobs(transcripts), expected, atol=1e-3, rtol=1e-3)
        tiny.disturb(policy.weights.trainable)
        policy.save(tmp_path)


@pytest.mark.parametrize("kind", [*KINDS, *tiny.CLASSIFIERS])
def test_a_reward_model_and_its_export_give_what_transformers_gives(model, kind, tmp_path):
    def assert_as_in_transformers(reward_model, folder):
        ids = reward_model.renderer.scoring_ids([PROMPT] * 2, REPLIES, 99).items
        stock = AutoModelForSequenceClassification.from_pretrained(folder, trust_remote_code=True)
        tokenizer = AutoTokenizer.from_pretrained(folder)
        expected = torch.cat([stock(**tokenizer(PROMPT + reply, return_tensors="pt")).logits for reply in REPLIES])
        torch.testing.assert_close(reward_model.logits(ids), expected, atol=1e-3, rtol=1e-3)

    folder = model(**KINDS.get(kind, {"family": kind}), labels=["score"])
    assert_as_in_transformers(RewardModel.load(folder, TRUSTING), folder)
    trained = RewardModel.load(folder, TRUSTING, lora_rank=2)
    tiny.disturb(trained.weights.trainable)
    trained.save(tmp_path, trained.calibration, set())
    assert_as_in_transformers(trained, tmp_path)


def test_a_wide_model_runs_in_bf16_by_default_and_stays_close(model, monkeypatch):
    monkeypatch.setattr("rlhf.models.compute.has_bf16", lambda device: True)
    policy, transcript = Policy.load(model(**tiny.WIDE), tiny.compute(precision="auto")), tiny.transcripts()[1]
    error = policy.logprobs([transcript])[0] - tiny.stock_logprobs(tiny.stock(model(**tiny.WIDE)), transcript).cpu()
    assert policy.backbone.mode.dtype == torch.bfloat16 and error.abs().mean() < 0.03


@pytest.mark.parametrize(
    ("labels", "lora_rank", "edit", "cause"),
    [
        (["x"], None, {"added": {"score.bias": torch.ones(1)}}, "would drop the weight score.bias"),
        (["x"], 2, {"added": {"score.bias": torch.ones(1)}}, "would drop the weight score.bias"),
        (["x"], 2, {"without": "model.norm.weight"}, "lacks the weight model.norm.weight"),
        (None, 2, {"added": {"model.layers.0.mlp.up_proj.bias": torch.ones(48)}}, "would drop .*up_proj.bias"),
        (None, 2, {"added": {"model.norm.weight": torch.ones(3)}}, r"model.norm.weight in the shape \[3\].*\[32\]"),
    ],
)
def test_a_weight_that_is_missing_or_would_be_dropped_is_named(model, labels, lora_rank, edit, cause, tmp_path):
    with pytest.raises(UserError, match=cause):
        folder = changed(model(labels=labels), tmp_path, **edit)
        (RewardModel if labels else Policy).load(folder, tiny.compute(), lora_rank=lora_rank)


def test_a_reward_model_with_tied_embeddings_is_no_policy(model):
    with pytest.raises(UserError, match=r"not a causal language model.*score\.weight"):
        Policy.load(model("gpt2", labels=["x"]), tiny.compute())


def test_weights_that_no_output_depends_on_are_no_obstacle(model, tmp_path):
    spare = {"transformer.h.0.attn.masked_bias": torch.ones(1), "v_head.summary.weight": torch.ones(1, 32)}
    folders = model("gpt2"), changed(model("gpt2"), tmp_path, spare)
    torch.testing.assert_close(*(Policy.load(each, tiny.compute()).logprobs(tiny.transcripts()) for each in folders))


def test_code_that_is_not_trusted_is_refused_with_the_setting_named(model, tmp_path):
    with pytest.raises(UserError, match="RemoteScorer: set trust_remote_code"):
        RewardModel.load(model(labels=["score"], remote=True), tiny.compute())
    shutil.copytree(model(), tmp_path, dirs_exist_ok=True)
    tiny.edit_json(tmp_path / "config.json", model_type="novel", auto_map={"AutoConfig": "remote.Config"})
    with pytest.raises(UserError, match=r"(?s)custom code.*trust_remote_code"):
        Policy.load(str(tmp_path), tiny.compute())


def test_a_multimodal_model_trains_its_text_layers_and_keeps_its_processor(model, tmp_path):
    policy = Policy.load(model("gemma3"), tiny.compute(), lora_rank=2)
    assert all(".language_model." in name for name in policy.weights.trainable)
    policy.save(tmp_path)
    assert {path.name for path in Path(model("gemma3")).iterdir()} == {path.name for path in tmp_path.iterdir()}
    torch.testing.assert_close(*(load_file(Path(each) / "model.safetensors") for each in (model("gemma3"), tmp_path)))


def test_sampling_defaults_that_transformers_will_not_save_are_exported(tmp_path):
    defaults = {"temperature": 0.9, "top_p": 0.6, "repetition_penalty": 1.2, "max_new_tokens": 7}
    (Path(tiny.save(tmp_path / "odd")) / "generation_config.json").write_text(
        json.dumps(defaults | {"eos_token_id": 5})
    )
    Policy.load(str(tmp_path / "odd"), tiny.compute(), lora_rank=2).save(tmp_path / "out")
    exported = tiny.stock(tmp_path / "out").generation_config.to_dict()
    assert exported.items() >= (defaults | {"eos_token_id": [0, 5]}).items()


@pytest.mark.parametrize("sizes", [(264, 320), (320, 264)])
def test_the_exact_kl_leaves_out_the_padding_of_the_larger_vocabulary(model, sizes):
    folders, transcript = [model(vocab_size=size) for size in sizes], tiny.transcripts()[1]
    policy, frozen = (Policy.load(folder, tiny.compute()) for folder in folders)
    ids, ((start, end),) = torch.tensor([transcript.ids], device=tiny.DEVICE), transcript.spans
    ours, theirs = (tiny.stock(each)(ids).logits[0, start - 1 : end - 1, :264].log_softmax(-1) for each in folders)
    beyond = tiny.Transcript((9, sizes[0] - 1, 8), ((1, 3),))
    measured, with_padding = Reference(frozen, adapter_off=False).contrast(policy, [transcript, beyond], 1.0)
    expected = torch.stack([(ours.exp() * (ours - theirs)).sum(1).cpu(), frozen.logprobs([transcript])[0]], 1)
    torch.testing.assert_close(measured, expected, atol=1e-4, rtol=1e-3)
    assert with_padding.isfinite().all()
