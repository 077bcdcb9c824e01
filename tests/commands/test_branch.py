"""`--from`: a new run that begins at a checkpoint of another."""

import json
import shutil

import pytest
import torch
import yaml

import rlhf
from rlhf.cli import main
from rlhf.config.commands import COMMANDS
from rlhf.config.validation import resolve
from rlhf.errors import UserError
from rlhf.runs.lineage import read_lineage
from tests import tiny

KEPT = {"steps": 4, "save_every": 1, "keep_checkpoints": 9}


def at(out, step):
    return out / "checkpoints" / f"step-{step:08d}"


@pytest.fixture(scope="module")
def trunk(rl, tmp_path_factory):
    """A finished PPO run with all its checkpoints. Tests must leave it unchanged."""
    return rlhf.ppo(**rl | KEPT, held_out=0.4, eval_every=1, out=tmp_path_factory.mktemp("trunk")).out


@pytest.mark.parametrize(
    ("command", "settings"),
    [
        ("sft", {}),
        ("reward", {}),
        ("dpo", {"lora_rank": 0}),
        ("ppo", {"held_out": 0.4, "eval_every": 1}),
        ("grpo", {"kl_budget": 0.1, "lora_rank": 0, "eval_every": 2, "learning_rate": 0.002}),
    ],
)
def test_a_branch_with_unchanged_settings_ends_as_the_unbroken_run(jobs, command, settings, tmp_path):
    whole = getattr(rlhf, command)(**jobs[command] | KEPT | settings, out=tmp_path / "whole")
    assert main([command, "--from", str(at(whole.out, 2)), "--out", str(tmp_path / "branch")]) == 0
    tiny.assert_identical(whole.out, tmp_path / "branch")
    states = (json.loads((at(out, 4) / "state.json").read_text()) for out in (whole.out, tmp_path / "branch"))
    unbroken, branched = ([(each["step"], each["scores"]) for each in state.get("checks", ())] for state in states)
    assert branched == unbroken  # the validations before the branch still compete


def test_a_branch_keeps_adam_and_the_reference_under_other_settings(trunk, tmp_path):
    branch = rlhf.ppo(from_checkpoint=at(trunk, 2), learning_rate=0.02, kl_coef=0.3, steps=3, out=tmp_path)
    before, (*shared, own) = tiny.metrics(trunk), tiny.metrics(tmp_path)
    assert shared == before[:2] and [row["step"] for row in branch.history] == [1, 2, 3]
    assert own["kl"] == before[2]["kl"] != 0 and own["kl_coef"] == 0.3
    assert own["learning_rate"] == pytest.approx(0.02 / 3)
    assert {tensor.item() for key, tensor in tiny.state(tmp_path).items() if key.startswith("step/")} == {6}


def test_a_branch_may_drop_the_critic_or_gain_one(trunk, tmp_path):
    rlhf.grpo(from_checkpoint=at(trunk, 2), out=tmp_path / "grpo")
    assert not any("critic" in key for key in tiny.state(tmp_path / "grpo"))
    rlhf.ppo(from_checkpoint=tmp_path / "grpo", steps=5, out=tmp_path / "ppo")
    assert ["value_loss" in row for row in tiny.metrics(tmp_path / "ppo")] == [True, True, False, False, True]


def test_a_branch_on_other_data_remembers_what_the_trunk_saw_and_resumes_without_it(trunk, tmp_path):
    shutil.copytree(trunk, source := tmp_path / "source")
    rows = tiny.write_rows(tmp_path / "new.jsonl", [{"prompt": f"New {number}:"} for number in range(20)])
    rlhf.ppo(from_checkpoint=at(source, 2), data=rows, steps=3, out=tmp_path / "branch")
    shutil.rmtree(source)
    result = rlhf.ppo(from_checkpoint=at(source, 2), data=rows, steps=4, out=tmp_path / "branch")
    trained_first = {rlhf.data.prompt_hash(rlhf.data.Prompt(row["prompt"])) for row in result.completions}
    assert len(trained_first) == 4 and trained_first <= read_lineage(str(result.model)).seen


def test_another_checkpoint_is_another_job(trunk, tmp_path):
    rlhf.ppo(from_checkpoint=at(trunk, 3), out=tmp_path)
    assert yaml.safe_load((tmp_path / "config.yaml").read_text())["from_checkpoint"] == str(at(trunk, 3))
    with pytest.raises(UserError, match="from_checkpoint: was step-00000003"):
        rlhf.ppo(from_checkpoint=at(trunk, 2), out=tmp_path)


def test_what_cannot_branch_is_refused_with_the_cause(trunk, model, tmp_path):
    for command, settings, cause in [
        (rlhf.ppo, {"lora_alpha": 5}, "belong to another lora_alpha"),
        (rlhf.ppo, {"model": model(seed=1)}, "belong to another model"),
        (rlhf.ppo, {"steps": 1}, "already at step 2"),
        (rlhf.ppo, {"from_checkpoint": at(trunk, 7)}, "no checkpoint step-00000007, only step-00000001"),
        (rlhf.ppo, {"from_checkpoint": tmp_path}, "neither a run's folder nor a checkpoint"),
        (rlhf.ppo, {"from_checkpoint": trunk, "learning_rate": 0.5}, "would end at step 4: give it more --steps"),
        (rlhf.sft, {}, "pass its model/ as --model"),
    ]:
        with pytest.raises(UserError, match=cause):
            command(**{"from_checkpoint": at(trunk, 2)} | settings, out=tmp_path / "out")
        assert not (tmp_path / "out" / "run.json").exists()


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_the_kl_is_measured_to_a_named_reference(rl, model, lora_rank, tmp_path):
    other = model(seed=1, stops=list(range(30)))
    with rlhf.online(**rl, reference=other, lora_rank=lora_rank, out=tmp_path) as job:
        assert job.step()["kl"] > 0.1
        job.run()
        measured = job.training.source.reference.logprobs(tiny.transcripts())
    expected = [tiny.stock_logprobs(tiny.stock(other), each).cpu() for each in tiny.transcripts()]
    torch.testing.assert_close(measured, expected, atol=1e-4, rtol=1e-4)


def test_dpo_starts_from_its_margin_over_a_named_reference(jobs, model, tmp_path):
    runs = {"own": {}, "other": {"reference": model(seed=1)}}
    own, other = (rlhf.dpo(**jobs["dpo"] | runs[name], out=tmp_path / name).history[0]["loss"] for name in runs)
    assert own == pytest.approx(0.6931, abs=1e-3) and abs(other - own) > 0.01


def test_a_branch_inherits_only_what_still_applies(rl, files, tmp_path):
    first = {"algorithm": "a2c", "critic": "separate", "reward_weight": -3, "sft_data": files["demonstrations"]}
    rlhf.ppo(**rl | first | {"steps": 1}, sft_coef=0.5, out=tmp_path)

    def settings(command, **flags):
        return resolve(COMMANDS[command], {}, {"from": tmp_path, "out": tmp_path / "branch", **flags})

    same = settings("ppo", reward=rl["reward"])
    assert (same.algorithm, same.critic, same.reward_weight, same.sft_coef) == ("a2c", "separate", [-3], 0.5)
    other = settings("grpo", reward="other.py:f", sft_data=None)
    assert (other.algorithm, other.critic, other.reward_weight, other.sft_coef) == ("grpo", "shared", [], 0.1)
    with pytest.raises(UserError, match="critic would have no effect"):
        settings("grpo", critic="separate")


def test_epochs_are_not_counted_over_other_data(jobs, files, tmp_path):
    rlhf.sft(**jobs["sft"] | {"steps": None, "batch_size": 40}, save_every=1, out=tmp_path / "first")
    with pytest.raises(UserError, match="with another batch_size, epochs cannot be counted"):
        rlhf.sft(from_checkpoint=tmp_path / "first", batch_size=5, out=tmp_path / "branch")


def test_a_branch_prints_the_date_and_keeps_the_defaults_of_its_run(trunk, tmp_path):
    shutil.copytree(trunk, source := tmp_path / "source")
    earlier = {"date": "2020-02-03", "first_format": 1}
    (source / "run.json").write_text(json.dumps(json.loads((source / "run.json").read_text()) | earlier))
    rlhf.ppo(from_checkpoint=at(source, 3), out=tmp_path / "branch")
    assert json.loads((tmp_path / "branch" / "run.json").read_text()).items() >= earlier.items()


def test_a_branch_is_stopped_for_a_constant_reward_and_may_keep_the_weights_that_it_began_with(rl, tmp_path):
    def odd(completion_ids):
        return [ids[0] % 2 for ids in completion_ids]

    def perverse(prompts, completion_ids):
        signs = [1 if rlhf.data.is_held_out(prompt, 0.4) else -1 for prompt in prompts]
        return [sign * (ids[0] % 2) for sign, ids in zip(signs, completion_ids, strict=True)]

    settings = {"reward": odd, "steps": 12, "samples_per_prompt": 32, "max_new_tokens": 1, "schedule": "constant"}
    first = rlhf.grpo(**rl | settings, held_out=0.4, kl_coef=0, out=tmp_path / "first")
    worse = rlhf.grpo(from_checkpoint=first.out, reward=perverse, steps=40, eval_every=40, out=tmp_path / "worse")
    assert worse.summary["exported_step"] == 12
    with pytest.raises(UserError, match="the same score, in each of 10 steps"):
        rlhf.grpo(from_checkpoint=first.out, reward=lambda prompts: [1] * len(prompts), steps=40, out=tmp_path / "flat")
