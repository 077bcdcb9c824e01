"""A caller's loaded model is written as it is, and left as it was."""

import os
import subprocess
import sys

import peft
import pytest
import torch
from transformers import AutoModelForSequenceClassification

from rlhf.errors import UserError
from rlhf.models import Policy, RewardModel, in_memory
from rlhf.models.loading import adapter_base
from tests import tiny
from tests.models.test_adapters import IDS, TRANSCRIPT, adapt


def train(model):
    tiny.disturb({name: weight for name, weight in model.named_parameters() if weight.requires_grad})
    return model


def with_peft(model, name="default", **options):
    return train(peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"], **options), name))


def with_own_adapter(model):
    model.add_adapter(peft.LoraConfig(target_modules=["q_proj"]))
    return train(model)


KINDS = {  # and whether it is an adapter on the files that it came from
    "trained": (train, False),
    "peft": (lambda model: with_peft(model, "mine", trainable_token_indices=[*TRANSCRIPT.ids[:2]]), True),
    "peft on a trained base": (lambda model: with_peft(train(model), modules_to_save=["norm"]), False),
    "pissa": (lambda model: with_peft(model, init_lora_weights="pissa"), False),
    "add_adapter": (with_own_adapter, True),
    "add_adapter on a trained base": (lambda model: with_own_adapter(train(model)), False),
    "merged": (lambda model: with_peft(model).merge_and_unload(), False),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_loaded_policy_gives_the_same_outputs_from_its_folder(model, kind, tmp_path):
    change, names_base = KINDS[kind]
    loaded = change(tiny.stock(folder := model(tie_word_embeddings=True))).eval()
    loaded.config.architectures = loaded.config.architectures if names_base else None  # saving would set it
    before = in_memory.digest(loaded, None), repr(loaded), torch.get_rng_state().tolist()
    in_memory.write(loaded, None, tmp_path)
    assert (in_memory.digest(loaded, None), repr(loaded), torch.get_rng_state().tolist()) == before
    assert (adapter_base(str(tmp_path)) == folder) == names_base
    ours = Policy.load(str(tmp_path), tiny.compute()).logprobs([TRANSCRIPT])[0]
    torch.testing.assert_close(ours, tiny.stock_logprobs(loaded, TRANSCRIPT).cpu(), atol=2e-4, rtol=2e-4)


@pytest.mark.parametrize("adapted", [False, True])
def test_a_loaded_classifier_gives_the_same_scores_from_its_folder(model, adapted, tmp_path):
    loaded = AutoModelForSequenceClassification.from_pretrained(model(), num_labels=1).to(tiny.DEVICE)
    loaded = adapt(loaded, tmp_path / "unused", task="SEQ_CLS") if adapted else loaded
    in_memory.write(loaded, tiny.tokenizer(), tmp_path)
    assert adapter_base(str(tmp_path)) == (model() if adapted else None)
    ours = RewardModel.load(str(tmp_path), tiny.compute()).logits([TRANSCRIPT.ids])
    torch.testing.assert_close(ours, loaded(IDS).logits.cpu(), atol=2e-4, rtol=2e-4)


def test_the_digest_follows_one_weight_and_the_template_but_not_the_process(model, tmp_path):
    adapt(model(), tmp_path, "all-linear")
    loaded = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path)
    code = "import peft, sys; from rlhf.models.in_memory import digest; "
    code += "print(digest(peft.AutoPeftModelForCausalLM.from_pretrained(sys.argv[1])))"
    other = subprocess.check_output([sys.executable, "-c", code, tmp_path], env=os.environ | {"PYTHONHASHSEED": "7"})
    assert (first := in_memory.digest(loaded)) == other.decode().strip()
    assert in_memory.digest(loaded, tiny.tokenizer(chat=True)) != first
    list(loaded.parameters())[3].data[5, 1] += 1e-6
    assert in_memory.digest(loaded) != first


def test_a_quantised_model_is_refused(model, tmp_path):
    loaded = tiny.stock(model())
    loaded.config.quantization_config = {"quant_method": "bitsandbytes", "load_in_4bit": True}
    with pytest.raises(UserError, match="quantised"):
        in_memory.write(loaded, None, tmp_path)


def test_a_lora_config_becomes_settings_or_is_refused_by_name():
    config = peft.LoraConfig(r=4, lora_alpha=6, target_modules=["v", "q"], use_rslora=True, task_type="CAUSAL_LM")
    assert in_memory.settings_of(config) == {"lora_rank": 4, "lora_alpha": 12, "lora_targets": ["q", "v"]}
    assert in_memory.settings_of(peft.LoraConfig())["lora_targets"] == ["peft-default"]
    with pytest.raises(UserError, match=r"lora_dropout=0\.1, bias='all'.* Dropout is always off"):
        in_memory.settings_of(peft.LoraConfig(lora_dropout=0.1, bias="all"))
    with pytest.raises(UserError, match="layers_to_transform=0"):
        in_memory.settings_of(peft.LoraConfig(target_modules=["q"], layers_to_transform=0))
