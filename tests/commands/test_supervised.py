import json
import math
import subprocess
import sys
import weakref

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import rlhf
from rlhf import data
from rlhf.models import Policy, RewardModel
from rlhf.rewards.completion import Completion
from rlhf.rewards.total import WeightedReward
from tests import tiny


def test_the_sft_loss_is_the_cross_entropy_of_the_replies_alone(model, tmp_path):
    rows = [{"prompt": "A long question?", "completion": " Yes"}, {"prompt": "Hi", "completion": " there, you"}]
    rlhf.sft(model=model("gpt2"), data=tiny.write_rows(tmp_path / "d.jsonl", rows), out=tmp_path / "out", held_out=0)
    encode, logprobs = tiny.tokenizer().encode, []
    for row in rows:
        ids = (*encode(row["prompt"] + row["completion"]), 0)
        logprobs += tiny.stock_logprobs(
            tiny.stock(model("gpt2")), data.Transcript(ids, ((len(row["prompt"]), len(ids)),))
        )
    assert tiny.metrics(tmp_path / "out")[0]["loss"] == pytest.approx(-torch.stack(logprobs).mean().item(), abs=1e-4)


@pytest.mark.parametrize("tied", [True, False])
def test_a_base_model_with_lora_learns_to_stop_on_new_chat_tokens(model, tied, tmp_path):
    donor = tiny.tokenizer()
    donor.add_special_tokens({"extra_special_tokens": ["<turn>", "<over>"]})
    donor.chat_template = tiny.TEMPLATE.replace("<start>", "<turn>").replace("<end>", "<over>")
    donor.save_pretrained(tmp_path / "donor")
    rows = tiny.write_rows(tmp_path / "d.jsonl", [{"prompt": f"Q{at}", "completion": "ok"} for at in range(16)])
    base = model(tie_word_embeddings=tied)
    result = rlhf.sft(
        model=base, data=rows, out=tmp_path / "out", chat_template=tmp_path / "donor", steps=80, learning_rate=0.02
    )

    tokenizer, reloaded = AutoTokenizer.from_pretrained(result.model), tiny.stock(result.model)
    inputs = tokenizer.apply_chat_template(
        [{"role": "user", "content": "Q3"}], add_generation_prompt=True, return_tensors="pt"
    )
    output = reloaded.generate(**inputs.to(tiny.DEVICE), max_new_tokens=20, do_sample=False)
    assert tokenizer.decode(output[0, inputs["input_ids"].shape[1] :]) == "ok<over>"
    before, after = (each.get_input_embeddings().weight[: tiny.VOCABULARY] for each in (tiny.stock(base), reloaded))
    assert torch.equal(before, after)
    whole = data.Transcript(tuple(output[0].tolist()), ((1, output.shape[1]),))
    (from_adapter,) = Policy.load(str(result.out / "adapter"), tiny.compute()).logprobs([whole])
    torch.testing.assert_close(from_adapter, tiny.stock_logprobs(reloaded, whole).cpu(), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("lora_rank", [0, 4])
@pytest.mark.parametrize("family", ["llama", "gpt2", "bert", "distilbert"])
def test_a_reward_model_learns_and_loads_in_transformers_with_centred_scores(model, files, family, lora_rank, tmp_path):
    backbone = model(family, **{"labels": ["a", "b", "c"]} if "bert" in family else {"pad_token_id": 0})
    settings = {"data": files["pairs"], "lora_rank": lora_rank, "learning_rate": 0.003, "epochs": 4}
    result = rlhf.reward(model=backbone, out=tmp_path, **settings)
    report = json.loads((tmp_path / "report.json").read_text())
    assert result.summary["held_out_accuracy"] == report["accuracy"]["value"] > 0.85

    trained_on = data.split(data.load(files["pairs"]).comparisons(), 0.1)[0]
    completions = [Completion(each.prompt, answer) for each in trained_on for answer in each.answers]
    scores = torch.tensor([s.total for s in WeightedReward.load([str(result.model)], tiny.compute())(completions)])
    assert abs(scores.mean()) < 0.15 and abs(scores.std() - 1) < 0.15
    plain = AutoModelForSequenceClassification.from_pretrained(result.model)
    texts = [each.prompt.content + each.reply for each in completions]
    logits = plain(**AutoTokenizer.from_pretrained(result.model)(texts, padding=True, return_tensors="pt")).logits[:, 0]
    calibration = plain.config.rlhf_calibration
    torch.testing.assert_close((logits - calibration["mean"]) / calibration["deviation"], scores, atol=1e-3, rtol=1e-3)


def test_a_fresh_process_reproduces_the_scores_that_training_measured(jobs, files, tmp_path):
    result = rlhf.reward(**jobs["reward"], out=tmp_path / "rm")
    held_out = [row for row in tiny.read_rows(files["pairs"]) if data.is_held_out(row["prompt"], 0.1)]
    settings = {"reward": result.model, "data": tiny.write_rows(tmp_path / "held.jsonl", held_out)}
    subprocess.run(
        [sys.executable, "-m", "rlhf", "score", *tiny.flags(settings | {"out": tmp_path / "fresh"})], check=True
    )
    rlhf.score(**settings, out=tmp_path / "here")
    fresh, here = (
        [row["chosen_score"] for row in tiny.read_rows(tmp_path / name / "scores.jsonl")] for name in ("fresh", "here")
    )
    assert fresh == pytest.approx(here, abs=1e-5) and len(set(fresh)) > 1
    trained, rescored = (json.loads((tmp_path / name / "report.json").read_text()) for name in ("rm", "fresh"))
    assert rescored["accuracy"] == trained["accuracy"]
    assert rescored["calibration_error"] == pytest.approx(trained["calibration_error"], abs=1e-4)


@pytest.mark.parametrize("command", ["sft", "dpo", "reward"])
def test_closing_figures_are_those_of_the_exported_weights(jobs, command, tmp_path, monkeypatch):
    def and_spoil(save):
        def spoiling(self, folder, *rest):
            save(self, folder, *rest)
            weights = load_file(folder / "model.safetensors")
            save_file({name: 0 * each for name, each in weights.items()}, folder / "model.safetensors")

        return spoiling

    monkeypatch.setattr(Policy, "save", and_spoil(Policy.save))
    monkeypatch.setattr(RewardModel, "save", and_spoil(RewardModel.save))
    result = getattr(rlhf, command)(**jobs[command] | {"steps": 20}, out=tmp_path)
    if command == "sft":
        assert result.summary["held_out_loss"] == pytest.approx(math.log(tiny.VOCABULARY))
    elif command == "dpo":  # a uniform model favours the shorter reply
        assert result.summary["held_out_accuracy"] < 0.9 < tiny.metrics(tmp_path)[-1]["accuracy"]
    else:
        assert result.summary["held_out_accuracy"] == 0.5
        assert json.loads((result.model / "config.json").read_text())["rlhf_calibration"]["mean"] == 0


def test_training_is_freed_before_the_export_is_loaded(jobs, tmp_path, monkeypatch):
    loaded, build = [], Policy.__init__

    def watch(self, model, *arguments, **options):
        assert "staging" not in model.name_or_path or not any(each() for each in loaded)
        loaded.append(weakref.ref(model))
        build(self, model, *arguments, **options)

    monkeypatch.setattr(Policy, "__init__", watch)
    rlhf.dpo(**jobs["dpo"], lora_rank=0, out=tmp_path)
    assert len(loaded) == 3


def test_sft_that_ends_worse_than_it_began_says_so(jobs, tmp_path, capsys):
    for rate, worse in ((0.01, False), (3, True)):
        rlhf.sft(**jobs["sft"] | {"learning_rate": rate}, lora_rank=0, out=tmp_path / str(rate))
        assert ("worse than the starting model" in capsys.readouterr().out.splitlines()[-1]) == worse


@pytest.mark.parametrize("command", ["dpo", "sft"])
def test_no_stop_token_is_trained_after_a_reply_that_pairs_cut(rl, command, tmp_path, monkeypatch):
    stopped, trained, read = {}, set(), Policy.read

    def reward(prompts, completions, completion_ids):
        stopped.update({(p, c): ids[-1] < 30 for p, c, ids in zip(prompts, completions, completion_ids, strict=True)})
        return [sum(ids) for ids in completion_ids]

    settings = {"model": rl["model"], "data": rl["data"], "max_new_tokens": 5, "max_prompts": 6}
    path = rlhf.pairs(**settings, reward=reward, out=tmp_path / "pairs").out / "pairs.jsonl"
    # Some of this model's many stop tokens are ordinary letters, so it trains here with just one.
    rows, plain = tiny.read_rows(path), tiny.save(tmp_path / "plain")
    monkeypatch.setattr(
        Policy, "read", lambda self, batch, *a, **k: trained.update(batch) or read(self, batch, *a, **k)
    )
    getattr(rlhf, command)(model=plain, data=path, held_out=0, out=tmp_path / "out")
    sides = ("chosen", "rejected") if command == "dpo" else ("chosen",)
    replies = {(row["prompt"], row[side]): row[f"{side}_cut"] for row in rows for side in sides}
    assert all(cut != stopped[reply] for reply, cut in replies.items()) and set(replies.values()) == {True, False}
    encode = tiny.tokenizer().encode
    assert {each.ids for each in trained} == {
        (*encode("".join(text)), *[0] * (not cut)) for text, cut in replies.items()
    }


def test_an_untrained_reward_model_is_constant_and_scores_one_half(jobs, tmp_path):
    rlhf.reward(**jobs["reward"], out=tmp_path)
    first = tiny.metrics(tmp_path)[0]
    assert (first["accuracy"], first["loss"]) == pytest.approx((0.5, 0.693147))


@pytest.mark.parametrize("chat", [False, True])
def test_a_reward_model_reads_the_same_ids_in_training_rl_and_evaluation(model, chat, tmp_path, monkeypatch):
    seen, read = [], RewardModel.read
    monkeypatch.setattr(RewardModel, "read", lambda self, rows: seen.append(set(rows)) or read(self, rows))
    monkeypatch.setattr(data.Renderer, "reply_text", lambda self, ids: " fine")
    pairs = tiny.write_rows(tmp_path / "pairs.jsonl", [{"prompt": "How is it?", "chosen": " fine", "rejected": " bad"}])
    reward_model = rlhf.reward(model=model(chat=chat), data=pairs, out=tmp_path / "rm", held_out=0).model
    trained, seen[:] = seen[0], []
    common = {"model": model(chat=not chat), "reward": reward_model, "data": pairs, "max_new_tokens": 2}
    rlhf.grpo(**common, out=tmp_path / "rl", steps=1, held_out=0)
    rlhf.evaluate(**common, reference=common["model"], out=tmp_path / "eval")
    assert len(seen) == 3 and len(set().union(*seen)) == 1 and seen[0] < trained


def test_dpo_starts_undecided_and_learns_the_preference(jobs, tmp_path):
    result = rlhf.dpo(**jobs["dpo"] | {"steps": 20}, out=tmp_path)
    assert tiny.metrics(tmp_path)[0]["loss"] == pytest.approx(0.693147)
    assert result.summary["held_out_accuracy"] == pytest.approx(1)


@pytest.mark.parametrize("command", ["sft", "reward", "dpo", "ppo", "grpo"])
def test_the_gradient_is_the_same_for_any_micro_batch_size(jobs, command, tmp_path):
    for tokens in (1, 40, 4096):
        settings = {"steps": 1, "micro_batch_tokens": tokens, "max_grad_norm": 1e9, "lora_rank": 0}
        getattr(rlhf, command)(
            **jobs[command] | settings | ({"minibatches": 1} if command == "ppo" else {}), out=tmp_path / str(tokens)
        )
    expected = tiny.first_gradient(tmp_path / "4096")
    assert expected.abs().max() > 1e-3
    for tokens in ("1", "40"):
        torch.testing.assert_close(tiny.first_gradient(tmp_path / tokens), expected, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_steps_of_a_millionth_move_the_weights_under_bf16(jobs, lora_rank, tmp_path):
    settings = {"precision": "bf16", "learning_rate": 1e-6, "lora_rank": lora_rank}
    rlhf.sft(**jobs["sft"] | settings, out=tmp_path)
    assert {tensor.dtype for tensor in tiny.state(tmp_path).values()} == {torch.float32}
    name = "model.layers.0.mlp.up_proj.weight"
    start = 0 if lora_rank else tiny.stock(jobs["sft"]["model"]).state_dict()[name].cpu()
    trained = name.replace("weight", "lora_B.default.weight") if lora_rank else name
    change = (tiny.state(tmp_path)[f"weight/model.{trained}"] - start).abs()
    assert (change > 0).float().mean() > 0.9 and change.max() < 1e-5


def test_rows_that_are_too_long_are_counted_aloud(jobs, tmp_path, capsys):
    rlhf.sft(**jobs["sft"], max_length=18, out=tmp_path)
    rows = tiny.read_rows(jobs["sft"]["data"])
    long = sum(len(row["prompt"] + row["completion"]) + 1 > 18 for row in rows)
    assert f"{len(rows) - long} rows kept, {long} dropped (too long)" in capsys.readouterr().out


@pytest.mark.parametrize("command", ["sft", "reward", "dpo"])
def test_every_setting_changes_something(jobs, command, tmp_path):
    changes = {"seed": 1, "precision": "bf16", "format": "chat", "learning_rate": 0.02, "schedule": "constant"}
    changes |= {"lora_rank": 2, "max_grad_norm": 1e-9, "held_out": 0.5, "max_length": 18, "batch_size": 30, "epochs": 2}
    changes |= {"kl_coef": 0.5} if command == "dpo" else {}
    outcomes = {}
    for number, change in enumerate([{}, *({name: value} for name, value in changes.items())]):
        out = getattr(rlhf, command)(
            **jobs[command] | {"steps": None, "batch_size": 40} | change, out=tmp_path / str(number)
        ).out
        assert outcomes.setdefault(tiny.effects(out), change) == change
