"""An adapter gives what peft gives, or is refused."""

import shutil

import huggingface_hub
import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    AutoTokenizer,
)

import rlhf
from rlhf.errors import UserError
from rlhf.models import Policy, RewardModel, adapters
from tests import tiny

TRANSCRIPT = tiny.transcripts()[1]
IDS = torch.tensor([TRANSCRIPT.ids], device=tiny.DEVICE)


def adapt(base, folder, targets=("q_proj",), task="CAUSAL_LM", **options):
    """Saves a trained LoRA, and returns peft's model."""
    base = AutoModelForCausalLM.from_pretrained(base) if isinstance(base, str) else base
    targets = targets if isinstance(targets, str) else list(targets)
    adapted = peft.get_peft_model(base, peft.LoraConfig(r=4, target_modules=targets, task_type=task, **options))
    tiny.disturb({name: weight for name, weight in adapted.named_parameters() if weight.requires_grad}, 0.2)
    adapted.save_pretrained(folder)
    return adapted.to(tiny.DEVICE).eval()


def assert_gives(name, oracle, out):
    """As it is loaded, and as it is exported."""
    policy = Policy.load(str(name), tiny.compute(), lora_rank=2)
    policy.save(out)
    expected = tiny.stock_logprobs(oracle, TRANSCRIPT)
    for ours in (policy.read([TRANSCRIPT])[0], tiny.stock_logprobs(tiny.stock(out), TRANSCRIPT)):
        torch.testing.assert_close(ours, expected, atol=2e-4, rtol=2e-4)


@pytest.mark.parametrize(
    "options",
    [
        {"targets": ["lm_head"]},
        {"targets": ["embed_tokens", "v_proj"]},
        {"targets": ["embed_tokens", "lm_head"], "ensure_weight_tying": True},
        {"modules_to_save": ["lm_head"]},
        {"trainable_token_indices": [*TRANSCRIPT.ids[:3]]},
        {"layer_replication": [[0, 2], [1, 2]]},
        {"use_dora": True},
    ],
    ids=lambda options: "-".join(options),
)
def test_an_adapter_on_shared_weights_changes_only_its_own_layers(model, options, tmp_path):
    adapt(model(tie_word_embeddings=True), tmp_path / "lora", **options)
    oracle = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "lora").to(tiny.DEVICE)
    assert_gives(tmp_path / "lora", oracle, tmp_path / "out")


def test_an_export_whose_embeddings_came_apart_says_so_to_servers(model, tmp_path):
    adapt(model(tie_word_embeddings=True), tmp_path / "lora", ["lm_head"])
    Policy.load(str(tmp_path / "lora"), tiny.compute(), lora_rank=2).save(tmp_path / "out")
    assert not AutoConfig.from_pretrained(tmp_path / "out").tie_word_embeddings


def test_a_merge_that_changes_the_outputs_is_refused(model, tmp_path, monkeypatch):
    adapt(model(tie_word_embeddings=True), tmp_path, ["lm_head"])
    monkeypatch.setattr(adapters, "_untie", lambda *_, **__: None)
    with pytest.raises(UserError, match="other outputs than in peft"):
        Policy.load(str(tmp_path), tiny.compute())


@pytest.mark.parametrize("targets", ["all-linear", r".*language_model.*\.(q|v)_proj"])
def test_an_adapter_of_the_multimodal_class_reaches_the_text_model(model, targets, tmp_path):
    oracle = adapt(AutoModelForImageTextToText.from_pretrained(model("qwen3_5")), tmp_path / "lora", targets)
    assert_gives(tmp_path / "lora", oracle, tmp_path / "out")


def test_an_adapter_of_the_bare_model_keeps_its_ranks_and_scales(model, tmp_path):
    patterns = {"rank_pattern": {"^layers.0.mlp.up_proj": 2}, "alpha_pattern": {"^layers.1.mlp.up_proj": 40}}
    bare = adapt(AutoModel.from_pretrained(model()), tmp_path / "lora", ["up_proj"], None, **patterns)
    oracle = tiny.stock(model())
    oracle.model = bare.get_base_model()
    assert_gives(tmp_path / "lora", oracle, tmp_path / "out")


@pytest.mark.parametrize(
    ("rename", "cause"),
    [
        (lambda key: key.replace("q_proj", "query"), "no place for the weight model.layers.0.self_attn.query"),
        (lambda key: key.replace("layers.1", "layers.0"), "lacks the weight model.layers.1.self_attn.q_proj"),
    ],
)
def test_an_adapter_whose_weights_do_not_fit_is_refused(model, rename, cause, tmp_path):
    adapt(model(), tmp_path)
    path = tmp_path / "adapter_model.safetensors"
    save_file({rename(key): weight for key, weight in load_file(path).items()}, path)
    with pytest.raises(UserError, match=cause):
        Policy.load(str(tmp_path), tiny.compute())


def test_a_damaged_or_stacked_adapter_is_refused_with_the_cause(model, tmp_path):
    for folder in (first := tmp_path / "first", second := tmp_path / "second"):
        adapt(model(), folder)
    tiny.edit_json(second / "adapter_config.json", base_model_name_or_path=str(first))
    with pytest.raises(UserError, match="is another adapter"):
        Policy.load(str(second), tiny.compute())
    path = first / "adapter_model.safetensors"
    save_file({key: weight * torch.nan for key, weight in load_file(path).items()}, path)
    with pytest.raises(UserError, match="NaN or infinite values in the weight model"):
        Policy.load(str(first), tiny.compute())
    path.unlink()
    with pytest.raises(UserError, match="has no adapter_model"):
        Policy.load(str(first), tiny.compute())


@pytest.mark.parametrize("kind", [peft.PromptTuningConfig, peft.PrefixTuningConfig])
def test_an_adapter_that_changes_no_weights_is_refused(model, kind, tmp_path):
    base = AutoModelForCausalLM.from_pretrained(model())
    peft.get_peft_model(base, kind(task_type="CAUSAL_LM", num_virtual_tokens=2)).save_pretrained(tmp_path)
    with pytest.raises(UserError, match="_TUNING adapter, which cannot be merged"):
        Policy.load(str(tmp_path), tiny.compute())


@pytest.mark.parametrize("multiple", [1, 64])
def test_an_adapter_whose_vocabulary_grew_loads(model, multiple, tmp_path):
    base, tokenizer = AutoModelForCausalLM.from_pretrained(model(tie_word_embeddings=True)), tiny.tokenizer()
    tokenizer.add_tokens(["<plan>"])
    base.resize_token_embeddings(len(tokenizer), pad_to_multiple_of=multiple)
    oracle = adapt(base, tmp_path / "lora", modules_to_save=["embed_tokens", "lm_head"])
    tokenizer.save_pretrained(tmp_path / "lora")
    assert_gives(tmp_path / "lora", oracle, tmp_path / "out")


def test_an_adapter_on_the_hub_brings_its_tokenizer_and_its_bases_revision(model, tmp_path, monkeypatch):
    def publish(folder, repository, revision, commit):
        root = tmp_path / "cache" / f"models--someone--{repository}"
        shutil.copytree(folder, root / "snapshots" / commit)
        (root / "refs").mkdir(exist_ok=True)
        (root / "refs" / revision).write_text(commit)
        (root / ".no_exist" / commit).mkdir(parents=True)
        (root / ".no_exist" / commit / ("config.json" if repository == "lora" else "adapter_config.json")).touch()

    oracle = adapt(model(seed=1), lora := tmp_path / "lora")
    tiny.edit_json(lora / "adapter_config.json", base_model_name_or_path="someone/base", revision="first")
    tiny.tokenizer(chat=True).save_pretrained(lora)
    (lora / "generation_config.json").write_text('{"eos_token_id": 7}')
    publish(model(), "base", "main", "a" * 40)
    publish(model(seed=1), "base", "first", "b" * 40)
    publish(lora, "lora", "main", "c" * 40)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert_gives("someone/lora", oracle, tmp_path / "out")
    assert AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == tiny.TEMPLATE
    assert tiny.stock(tmp_path / "out").generation_config.eos_token_id == [0, 3, 7]


@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
def test_a_language_models_adapter_is_merged_and_then_given_a_head(model, family, files, tmp_path):
    targets = ["q_proj", "lm_head"]
    oracle = adapt(model(family), tmp_path / "lora", targets).get_base_model().base_model(IDS).last_hidden_state[0]
    reward_model = RewardModel.load(str(tmp_path / "lora"), tiny.compute(), lora_rank=2)
    torch.testing.assert_close(
        reward_model.backbone.hidden([TRANSCRIPT.ids], [[20]])[0], oracle[20], atol=2e-4, rtol=2e-4
    )
    result = rlhf.reward(model=tmp_path / "lora", data=files["pairs"], steps=2, held_out=0, out=tmp_path / "out")
    assert RewardModel.load(str(result.model), tiny.compute()).logits([TRANSCRIPT.ids]).abs() > 0
    with pytest.raises(UserError, match="not a reward model"):
        RewardModel.load(str(tmp_path / "lora"), tiny.compute())


def test_a_classifiers_adapter_scores_as_in_peft_and_is_no_policy(model, tmp_path):
    base = model(tie_word_embeddings=True)
    oracle = adapt(AutoModelForSequenceClassification.from_pretrained(base, num_labels=3), tmp_path, task="SEQ_CLS")
    scores = RewardModel.load(str(tmp_path), tiny.compute()).logits([TRANSCRIPT.ids])
    torch.testing.assert_close(scores, oracle(IDS).logits.cpu(), atol=2e-4, rtol=2e-4)
    assert RewardModel.load(str(tmp_path), tiny.compute(), lora_rank=2).logits([TRANSCRIPT.ids]).tolist() == [[0]]
    with pytest.raises(UserError, match=r"no place for the weight score\.weight"):
        Policy.load(str(tmp_path), tiny.compute())


@pytest.mark.parametrize("tied", [False, True])
def test_our_adapter_with_new_chat_tokens_loads_and_stops_in_both_libraries(model, tied, files, tmp_path):
    (template := tmp_path / "chat.jinja").write_text(tiny.TEMPLATE.replace("<end>", "<|over|>"))
    settings = {"data": files["demonstrations"], "steps": 2, "learning_rate": 0.02, "held_out": 0}
    result = rlhf.sft(model=model(tie_word_embeddings=tied), chat_template=template, out=tmp_path / "out", **settings)
    ids, folder = torch.tensor([[9, tiny.VOCABULARY, 7]]), result.out / "adapter"
    expected = tiny.stock(result.model).cpu()(ids).logits
    plain = AutoModelForCausalLM.from_pretrained(folder)
    assert tiny.VOCABULARY in plain.generation_config.eos_token_id
    for loaded in (plain, peft.AutoPeftModelForCausalLM.from_pretrained(folder)):
        torch.testing.assert_close(loaded(ids).logits, expected, atol=1e-3, rtol=1e-3)
