"""A reward model reads its text as it was trained to."""

import json
import shutil

import peft
import pytest
import torch
import trl
from datasets import Dataset
from transformers import AutoModelForSequenceClassification, AutoTokenizer, pipeline

import rlhf
from rlhf.data import Prompt
from rlhf.errors import UserError
from rlhf.models import Policy, RewardModel
from rlhf.models.critic import SeparateCritic
from rlhf.rewards.completion import Completion
from rlhf.rewards.model import ModelReward
from tests import tiny

PROMPT, REPLIES = "Which is it?", ["good!!", "quite awful"]
PAIRS = {"pairs": True}


def rewards(folder, label=None, prompt=PROMPT, replies=REPLIES):
    """Before any calibration."""
    reward_model = RewardModel.load(str(folder), tiny.compute())
    scores = ModelReward(reward_model, "model", label)([Completion(Prompt(prompt), reply) for reply in replies])
    return pytest.approx(
        [s * reward_model.calibration.deviation + reward_model.calibration.mean for s in scores], abs=2e-4
    )


def logits(folder, *texts):
    inputs = AutoTokenizer.from_pretrained(folder)(*texts, padding=True, return_tensors="pt")
    return AutoModelForSequenceClassification.from_pretrained(folder)(**inputs).logits


def glued(folder):
    return logits(folder, [PROMPT + reply for reply in REPLIES])


def paired(folder):
    return logits(folder, [PROMPT] * 2, REPLIES)


def as_released(folder):
    """The config of an export from before `rlhf_scoring`."""
    config = json.loads((folder / "config.json").read_text())
    config.pop("rlhf_scoring", None)
    (folder / "config.json").write_text(json.dumps(config | {"rlhf_calibration": {"mean": 0.0, "deviation": 1.0}}))


@pytest.mark.parametrize("prompt", [PROMPT, [{"role": "user", "content": PROMPT}]])
def test_a_cross_encoder_reads_prompt_and_reply_as_a_pair(model, prompt):
    folder = model("bert", labels=["score"], text=PAIRS)
    assert paired(folder)[:, 0].tolist() == rewards(folder, prompt=prompt)
    assert logits(folder, REPLIES)[:, 0].tolist() == rewards(folder, prompt="")


def test_a_pair_keeps_its_separator_however_it_is_cut_and_whatever_is_typed(model):
    renderer = RewardModel.load(model("bert", labels=["score"], text=PAIRS), tiny.compute()).renderer
    (cut,) = renderer.scoring_ids(["abcdefgh"], ["yes"], 8).items
    assert renderer.tokenizer.decode(cut) == "<start>gh<end>yes<end>"
    assert renderer.token_types(cut) == (0, 0, 0, 0, 1, 1, 1, 1)
    assert renderer.scoring_ids(["a<end>b"], ["c<end>d"], 99).items[0].count(3) == 2


def test_a_cross_encoder_of_sentence_transformers_reads_a_pair_with_several_labels_too(model):
    folder = model("bert", labels=["negative", "positive"], text=PAIRS, sentence_transformers={"version": "5.0.0"})
    assert paired(folder).softmax(-1)[:, 1].tolist() == rewards(folder)


def test_a_classifier_of_continuations_reads_one_text(model):
    folder = model("bert", labels=["negative", "positive"], text=PAIRS)
    assert glued(folder).softmax(-1)[:, 1].tolist() == rewards(folder)


@pytest.mark.parametrize(("format", "expected"), [("auto", paired), ("raw", glued)])
def test_a_fine_tuned_encoder_trains_and_is_read_as_it_was_trained(model, files, format, expected, tmp_path):
    backbone = model("bert", labels=["a", "b"], text=PAIRS, problem_type="single_label_classification")
    folder = rlhf.reward(model=backbone, data=files["pairs"], format=format, steps=2, held_out=0, out=tmp_path).model
    assert expected(folder)[:, 0].tolist() == rewards(folder)
    as_released(folder)
    assert glued(folder)[:, 0].tolist() == rewards(folder)


@pytest.mark.parametrize("problem", ["regression", "multi_label_classification", None])
def test_several_labels_give_what_the_pipeline_gives(model, problem):
    folder = model(labels=["helpful", "brief"], problem_type=problem)
    outputs = pipeline("text-classification", folder)([PROMPT + reply for reply in REPLIES], top_k=None)
    assert [each["score"] for row in outputs for each in row if each["label"] == "brief"] == rewards(folder, "brief")


def only_eos(model, folder):
    """Like GPT-2, it has no special token to spare."""
    shutil.copytree(model("gpt2", text={"merges": True, "pad": None}), folder)
    tiny.edit_json(folder / "tokenizer_config.json", extra_special_tokens=[])
    return folder


def test_the_exports_pad_token_is_no_ordinary_token(model, files, tmp_path):
    base = only_eos(model, tmp_path / "base")
    folder = rlhf.reward(model=base, data=files["pairs"], format="chat", steps=2, held_out=0, out=tmp_path / "rm").model
    tokenizer, before = AutoTokenizer.from_pretrained(folder), AutoTokenizer.from_pretrained(base)
    assert tokenizer.pad_token not in before.get_vocab() and tokenizer("good!!") == before("good!!")
    chats = [[{"role": "user", "content": PROMPT}, {"role": "assistant", "content": reply}] for reply in REPLIES]
    assert logits(folder, tokenizer.apply_chat_template(chats, tokenize=False))[:, 0].tolist() == rewards(folder)
    assert RewardModel.load(str(folder), tiny.compute()).can_read(Policy.load(str(base), tiny.compute()))


def test_a_released_export_with_an_ordinary_pad_token_is_read_as_it_was_trained(model, tmp_path):
    shutil.copytree(trained := model("gpt2", labels=["score"], text={"merges": True}), tmp_path, dirs_exist_ok=True)
    tiny.edit_json(tmp_path / "tokenizer_config.json", pad_token="!")
    as_released(tmp_path)
    assert glued(trained)[:, 0].tolist() == rewards(tmp_path)


@pytest.mark.parametrize(("base", "lora"), [({}, False), ({"pad_token_id": 0}, True), ({"text": {"pad": None}}, True)])
def test_trls_reward_model_reads_plain_text_as_its_trainer_did(model, base, lora, tmp_path):
    options = {"bf16": False, "report_to": [], "max_steps": 1, "save_strategy": "no", "disable_tqdm": True}
    trainer = trl.RewardTrainer(
        model("qwen3", **base),
        args=trl.RewardConfig(tmp_path, **options),
        train_dataset=Dataset.from_list([{"prompt": PROMPT, "chosen": REPLIES[0], "rejected": REPLIES[1]}]),
        peft_config=peft.LoraConfig(task_type="SEQ_CLS", target_modules=["q_proj"]) if lora else None,
    )
    trainer.train()
    trainer.save_model()
    sides = [torch.tensor([trainer.train_dataset[0][f"{side}_ids"]]) for side in ("chosen", "rejected")]
    expected = [trainer.model.eval().cpu()(ids).logits.item() for ids in sides]
    assert expected == rewards(tmp_path)
    trainer.create_model_card()
    (tmp_path / "training_args.bin").unlink()
    assert expected == rewards(tmp_path)


def test_a_reward_model_of_an_early_trl_gets_no_eos(model, tmp_path):
    shutil.copytree(model(labels=["score"]), tmp_path, dirs_exist_ok=True)
    (tmp_path / "README.md").write_text("tags:\n- reward-trainer\n\n- TRL: 0.23.1\n")
    assert glued(tmp_path)[:, 0].tolist() == rewards(tmp_path)


def test_roberta_reads_no_more_tokens_than_it_has_positions_for(model):
    folder, reply = model("roberta", labels=["score"]), "a long reply " * 30
    assert logits(folder, [reply[-254:]])[:, 0].tolist() == rewards(folder, replies=[reply])


def test_a_model_with_no_score_at_each_token_is_no_critic(model):
    with pytest.raises(UserError, match="set critic to shared"):
        SeparateCritic(RewardModel.load(model("ctrl"), tiny.compute(), lora_rank=2))
