"""What a program can pass to the Python API, and what it gets back."""

import importlib
import inspect
import json
import pkgutil
import random

import datasets
import pandas
import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

import rlhf
from rlhf.errors import UserError
from rlhf.runs.lineage import read_lineage
from tests import tiny


@pytest.mark.parametrize("kind", [list, datasets.Dataset.from_list, pandas.DataFrame])
def test_rows_in_memory_are_the_same_job_as_their_file(rl, kind, tmp_path, capsys):
    rlhf.grpo(**rl | {"data": kind(tiny.read_rows(rl["data"])), "steps": 1}, out=tmp_path)
    rlhf.grpo(**rl | {"steps": 1}, out=tmp_path)
    assert "already finished" in capsys.readouterr().out


def test_a_bad_value_is_not_printed_whole(rl, tmp_path):
    with pytest.raises(UserError) as error:
        rlhf.grpo(**rl | {"steps": [{"prompt": "x" * 500}] * 500}, out=tmp_path)
    assert len(str(error.value)) < 200


def test_loaded_models_train_as_their_folders_do_and_are_left_unchanged(rl, model, tmp_path):
    classifier = model(labels=["score"])
    policy, tokenizer = AutoModelForCausalLM.from_pretrained(rl["model"]), AutoTokenizer.from_pretrained(rl["model"])
    loaded = {
        "model": policy,
        "tokenizer": tokenizer,
        "reward": AutoModelForSequenceClassification.from_pretrained(classifier),
    }
    rlhf.grpo(**rl | {"reward": classifier}, lora_rank=0, out=tmp_path / "named")
    rlhf.grpo(**rl | loaded, lora_rank=0, out=tmp_path / "loaded")
    tiny.assert_identical(tmp_path / "named", tmp_path / "loaded")
    torch.testing.assert_close(policy.state_dict(), tiny.stock(rl["model"]).cpu().state_dict(), atol=0, rtol=0)
    assert rlhf.grpo(tmp_path / "loaded" / "config.yaml", steps=4).summary["steps"] == 4

    policy.lm_head.weight.data += 1
    with pytest.raises(UserError, match="holds another job"):
        rlhf.grpo(**rl | loaded, lora_rank=0, out=tmp_path / "loaded")
    assert len([*(tmp_path / "loaded" / "inputs").iterdir()]) == 2


def test_a_lora_config_sets_the_adapter_and_a_users_adapter_goes_on_training(jobs, rl, tmp_path):
    config = LoraConfig(r=2, lora_alpha=7, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    adapter = rlhf.sft(**jobs["sft"], peft_config=config, out=tmp_path / "sft").out / "adapter"
    saved = json.loads((adapter / "adapter_config.json").read_text())
    assert (saved["r"], saved["lora_alpha"]) == (2, 7)
    assert {name.rpartition(".")[2] for name in saved["target_modules"]} == {"q_proj", "v_proj"}

    base = AutoModelForCausalLM.from_pretrained(rl["model"])
    base.lm_head.weight.data *= 0.5  # so that the base has to be stored too
    config.init_lora_weights = False
    result = rlhf.grpo(**rl | {"model": get_peft_model(base, config)}, continue_adapter=True, out=tmp_path / "rl")
    assert abs(result.history[0]["kl"]) < 1e-5 < abs(result.history[-1]["kl"])
    assert json.loads((result.out / "adapter" / "adapter_config.json").read_text())["r"] == 2
    rlhf.sample(model=result.out / "adapter", data=rl["data"], max_prompts=1, max_new_tokens=2, out=tmp_path / "use")


@pytest.mark.parametrize("command", ["sft", "grpo"])
def test_a_callback_ends_a_run_cleanly(jobs, command, tmp_path):
    def enough(metrics):
        if metrics["step"] == 2:
            raise rlhf.StopTraining

    settings = jobs[command] | {"schedule": "constant", "held_out": 0.4}
    result = getattr(rlhf, command)(**settings | {"steps": 9}, callbacks=[enough], out=tmp_path / "stopped")
    short = getattr(rlhf, command)(**settings | {"steps": 2}, out=tmp_path / "short")
    assert [row["step"] for row in result.history] == [1, 2] and result.summary == short.summary | {"steps_planned": 9}
    torch.testing.assert_close(tiny.weights(result.out), tiny.weights(short.out), atol=0, rtol=0)


def test_a_call_works_under_no_grad_and_leaves_the_random_state(rl, tmp_path):
    rlhf.ppo(**rl, out=tmp_path / "plain")
    before = torch.get_rng_state(), random.getstate()
    with torch.no_grad():
        rlhf.ppo(**rl, out=tmp_path / "gradless")
        with rlhf.online(**rl, algorithm="ppo", out=tmp_path / "by-hand") as job:
            job.step()
            assert not torch.is_grad_enabled()
            job.run()
    assert torch.equal(torch.get_rng_state(), before[0]) and random.getstate() == before[1]
    tiny.assert_identical(tmp_path / "plain", tmp_path / "gradless")
    tiny.assert_identical(tmp_path / "plain", tmp_path / "by-hand")


@pytest.mark.parametrize("command", ["sft", "reward", "dpo", "grpo"])
def test_eval_data_is_measured_and_all_of_data_trains(jobs, command, tmp_path, capsys):
    rows = tiny.read_rows(jobs[command]["data"])
    apart = [row | {"prompt": f"Other {number}:"} for number, row in enumerate(rows[:8])]
    result = getattr(rlhf, command)(**jobs[command], eval_data=[*apart, rows[0]], eval_every=2, out=tmp_path)
    assert "holding out" not in capsys.readouterr().out
    assert ["eval_loss" in row or "eval_reward" in row for row in result.history][:2] == [False, True]
    assert any(name.startswith(("held_out_", "validation_")) for name in result.summary)


@pytest.mark.parametrize(
    ("name", "hint"),
    [
        ("max_completion_length", "is max_new_tokens here"),
        ("beta", "is kl_coef here"),
        ("per_device_train_batch_size", "prompts_per_step times samples_per_prompt"),
        ("top_p", "the model's own distribution"),
    ],
)
def test_a_name_from_trl_gets_ours_as_its_hint(rl, name, hint, tmp_path):
    with pytest.raises(UserError, match=hint):
        rlhf.grpo(**rl, **{name: 1}, out=tmp_path)


def test_no_class_tree_is_deeper_than_two():
    def depth(kind):
        return 1 + max((depth(base) for base in kind.__bases__ if base.__module__.startswith("rlhf.")), default=0)

    names = [each.name for each in pkgutil.walk_packages(rlhf.__path__, "rlhf.")]
    engine = ("rlhf.kernels", "rlhf.models", "rlhf.generation", "rlhf.__main__")
    modules = [importlib.import_module(name) for name in names if not name.startswith(engine)]
    classes = {
        kind
        for each in modules
        for _, kind in inspect.getmembers(each, inspect.isclass)
        if kind.__module__ == each.__name__
    }
    assert max(map(depth, classes)) == 2


def test_eval_data_needs_the_columns_that_the_reward_reads(rl, tmp_path):
    rows = [{"prompt": f"Sum {number}:", "answer": number} for number in range(9)]
    settings = rl | {"data": rows, "reward": lambda answer: answer, "eval_data": [{"prompt": "Other:"}]}
    with pytest.raises(UserError, match="lacks the column answer"):
        rlhf.grpo(**settings, out=tmp_path)


def test_a_loaded_model_keeps_its_record_and_scores_as_its_folder_does(jobs, scoring, tmp_path):
    folder = rlhf.reward(**jobs["reward"], out=tmp_path / "reward").model
    loaded = AutoModelForSequenceClassification.from_pretrained(folder)
    assert rlhf.score_texts(loaded, ["a", "bc"], "Q") == rlhf.score_texts(folder, ["a", "bc"], "Q")
    rlhf.score(reward=loaded, data=jobs["reward"]["data"], out=tmp_path / "score")
    (copy,) = (tmp_path / "score" / "inputs").iterdir()
    assert read_lineage(str(copy)) == read_lineage(str(folder))


def test_what_was_in_memory_is_asked_for_again(jobs, tmp_path):
    rows = tiny.read_rows(jobs["reward"]["data"])
    result = rlhf.reward(**jobs["reward"] | {"data": rows}, out=tmp_path / "reward")
    with pytest.raises(UserError, match="data was in memory"):
        rlhf.export(result.out)
    assert (rlhf.export(result.out, data=rows) / "config.json").read_text() == (
        result.model / "config.json"
    ).read_text()
    first = rlhf.grpo(**jobs["grpo"] | {"reward": lambda completions: [*map(len, completions)]}, out=tmp_path / "rl")
    with pytest.raises(UserError, match="pass it again"):
        rlhf.grpo(from_checkpoint=first.out, steps=5, out=tmp_path / "branch")
