"""What a released version stored still opens.

`format_1/` holds what commit eac6857 wrote: `sft` and `ppo`, stopped after step 3, and a finished `chain` and `reward`.
Files that were mere copies are left out, and the fixture puts them back.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import rlhf
from rlhf.errors import UserError
from rlhf.runs.lineage import read_lineage
from rlhf.runtime.migrations import chosen_check, named_tensors
from tests import tiny


@pytest.fixture
def stored(tmp_path):
    shutil.copytree(Path(__file__).with_name("format_1"), tmp_path, dirs_exist_ok=True)
    for path in (path for name in ("run.json", "config.yaml", "adapter_config.json") for path in tmp_path.rglob(name)):
        path.write_text(path.read_text().replace("/FOLDER", str(tmp_path)))
    for model in ("chain/rl/model", "chain/rl/adapter", "reward/model"):
        shutil.copy(tmp_path / "base" / "tokenizer.json", tmp_path / model)
    shutil.copytree(tmp_path / "chain/rl/model", tmp_path / "chain/model")
    for name in ("rl/metrics.jsonl", "rl/prompts_seen.json", "eval/report.json", "eval/report.html"):
        shutil.copy(tmp_path / "chain" / name, tmp_path / "chain")
    return tmp_path


@pytest.mark.parametrize("command", ["sft", "ppo"])
def test_a_run_of_format_1_goes_on_as_it_would_have(stored, command):
    # All matrices of this model's layers have one shape, so any two could be swapped without an error.
    steps = []
    getattr(rlhf, command)(stored / command / "config.yaml", callbacks=[lambda metrics: steps.append(metrics["step"])])
    assert steps == [3, 4]
    unbroken = tiny.read_rows(stored / f"{command}-unbroken.jsonl")
    for ours, theirs in zip(tiny.metrics(stored / command), unbroken, strict=True):
        names = ours.keys() & theirs.keys() & {"loss", "grad_norm", "reward", "kl", "value_loss", "eval_kl"}
        assert len(names) > 1
        assert [ours[name] for name in names] == pytest.approx([theirs[name] for name in names], rel=1e-3, abs=1e-5)


def test_a_finished_chain_of_format_1_is_the_same_job_and_takes_more_steps_around_the_users_files(stored, capsys):
    out, mine = stored / "chain", [stored / "chain" / name for name in ("model/README.md", "model/model.gguf")]
    for path in mine:
        path.write_text("mine")
    before = {path: path.stat().st_mtime_ns for path in out.rglob("*")}
    rlhf.run(out / "config.yaml")
    assert capsys.readouterr().out.count("already finished") == 2
    assert {path: path.stat().st_mtime_ns for path in out.rglob("*")} == before
    seen = read_lineage(str(out / "model")).seen
    assert rlhf.run(out / "config.yaml", rl={"steps": 3}).summary["rl"]["steps"] == len(tiny.metrics(out)) == 3
    assert [path.read_text() for path in mine] == ["mine"] * 2 and not (out / "rl/model/README.new.md").exists()
    assert read_lineage(str(out / "model")).seen > seen > set()


def test_an_evaluation_of_format_1_notices_an_edited_reward(stored):
    (stored / "rewards.py").write_text((stored / "rewards.py").read_text().replace("100", "-100"))
    with pytest.raises(UserError, match="reward: was"):
        rlhf.evaluate(stored / "chain/eval/config.yaml")


def test_models_of_format_1_keep_what_their_run_folders_say(stored):
    policy, reward_model = (read_lineage(str(stored / name / "model")) for name in ("chain/rl", "reward"))
    assert policy.seen == set(json.loads((stored / "chain/rl/prompts_seen.json").read_text())) and policy.is_known
    assert (reward_model.verdict, reward_model.unrecorded) == ("not shown to beat length alone", ("reward",))
    settings = {"data": stored / "rows.jsonl", "model": stored / "chain/rl/adapter", "steps": 1}
    rlhf.sft(**settings, out=stored / "on-adapter")
    path = stored / "base" / "model.safetensors"
    save_file({name: weight + 1 for name, weight in load_file(path).items()}, path)
    with pytest.raises(UserError, match="trained on other weights"):
        rlhf.sft(**settings, out=stored / "on-changed")


@pytest.mark.parametrize(("shrink", "score", "step"), [(1.0, 0.8, 2), (1.0, 0.1, 1), (14.75, 0.8, None)])
def test_the_chosen_weights_of_format_1_are_kept_unless_they_were_scaled_up(shrink, score, step):
    first = {"step": 1, "shrink": 0.5, "score": 0.5, "error": 0.01, "kl": 1}
    chosen = chosen_check([first, first | {"step": 2, "shrink": shrink, "score": score}], budget=1)
    assert (chosen and chosen["step"]) == step


def test_the_chosen_weights_of_format_1_get_the_names_of_their_parameters():
    tensors = {"1.weight": 1, "0.exp_avg": 2, "extra/chosen.1": 3}
    assert named_tensors(tensors, ["a.b", "c"]) == {"weight/c": 1, "exp_avg/a.b": 2, "chosen/c": 3}


def test_a_checkpoint_names_its_tensors_and_is_refused_if_they_are_not_the_models(jobs, tmp_path):
    settings = jobs["sft"] | {"lora_rank": 0, "steps": 1, "out": tmp_path}
    rlhf.sft(**settings)
    path = tmp_path / "checkpoints" / "step-00000001" / "tensors.safetensors"
    tensors = load_file(path)
    for name, weight in tiny.weights(tmp_path).items():
        assert torch.equal(tensors[f"weight/model.{name}"], weight)
    save_file({key.replace("q_proj", "query"): tensor for key, tensor in tensors.items()}, path)
    with pytest.raises(UserError, match=r"does not match the model: they differ in .*query"):
        rlhf.sft(**settings | {"steps": 2})


def test_the_vision_towers_adapter_of_format_1_is_left_out_only_if_it_never_trained():
    def stored(tower_moment):
        moments = {"0.exp_avg_sq": torch.tensor(tower_moment), "1.exp_avg_sq": torch.tensor(2.0)}
        return {"0.weight": torch.tensor(5.0), "1.weight": torch.tensor(6.0)} | moments

    assert named_tensors(stored(0.0), ["text"]) == {"weight/text": 6, "exp_avg_sq/text": 2}
    assert "weight/1" in named_tensors(stored(1.0), ["text"])  # which resuming refuses


@pytest.mark.parametrize(("first_format", "scoring"), [(1, "text"), (2, "pair")])
def test_a_reward_run_goes_on_reading_texts_as_its_format_did(model, files, first_format, scoring, tmp_path):
    settings = {"model": model("bert", labels=["x"], text={"pairs": True}), "data": files["pairs"], "out": tmp_path}
    rlhf.reward(**settings, steps=1)
    record = tmp_path / "run.json"
    record.write_text(record.read_text().replace('"first_format": 2', f'"first_format": {first_format}'))
    rlhf.reward(**settings, steps=2)
    assert f'"rlhf_scoring": "{scoring}"' in (tmp_path / "model" / "config.json").read_text()
