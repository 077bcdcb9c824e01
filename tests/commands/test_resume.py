import errno
import json
import math
import os
import random
import shutil
import signal
import subprocess
import sys
import time

import pytest
import torch

import rlhf
from rlhf.errors import UserError
from rlhf.models import Policy
from rlhf.runtime import checkpoints
from rlhf.train.update import Updater
from tests import tiny

COMMANDS = ["sft", "reward", "dpo", "ppo", "grpo"]


class Crash(Exception):
    pass


def at_step(step, action):
    return [lambda metrics: metrics["step"] == step and action()]


def listing(folder):
    return sorted(path.name for path in folder.iterdir())


def crash():
    raise Crash


STATEFUL = {"kl_budget": 0.5, "eval_every": 2}
CASES = [
    *((command, {}) for command in COMMANDS),
    ("sft", {"lora_rank": 0, "precision": "bf16", "batch_size": 40}),
    ("ppo", STATEFUL | {"critic": "separate", "update_epochs": 2, "lora_rank": 0}),
    ("grpo", STATEFUL | {"algorithm": "dapo", "reward": lambda completion_ids: [i[0] % 2 for i in completion_ids]}),
]


@pytest.mark.parametrize(("command", "changes"), CASES)
def test_a_crash_and_a_restart_end_bit_identical_to_an_unbroken_run(jobs, command, changes, tmp_path):
    run, settings = getattr(rlhf, command), jobs[command] | changes | {"steps": 7, "save_every": 3}
    run(**settings, out=tmp_path / "whole")
    for step in (1, 5):
        with pytest.raises(Crash):
            run(**settings, out=tmp_path / "broken", callbacks=at_step(step, crash))
        shutil.rmtree(tmp_path / "broken" / "checkpoints" / f"step-{step:08d}")  # which a kill would not have saved
    steps = []
    run(**settings, out=tmp_path / "broken", callbacks=[lambda metrics: steps.append(metrics["step"])])
    assert steps == [4, 5, 6, 7]
    tiny.assert_identical(tmp_path / "whole", tmp_path / "broken")
    assert (listing(tmp_path / "broken" / "checkpoints")) == ["step-00000006", "step-00000007"]


@pytest.mark.parametrize("command", ["ppo", "grpo"])
def test_runs_killed_at_random_moments_end_bit_identical(jobs, command, tmp_path):
    settings = jobs[command] | STATEFUL | {"steps": 40, "save_every": 1}
    line = [sys.executable, "-m", "rlhf", command, *tiny.flags(settings | {"out": tmp_path / "killed"})]
    getattr(rlhf, command)(**settings, out=tmp_path / "whole")
    moments, log = random.Random(0), tmp_path / "killed" / "metrics.jsonl"
    for lines in (3, 15):
        with subprocess.Popen(line, env=os.environ | {"OMP_NUM_THREADS": "1"}) as process:
            while process.poll() is None and not (log.exists() and log.read_text().count("\n") >= lines):
                time.sleep(0.002)
            time.sleep(moments.uniform(0, 0.02))
            process.kill()
        assert process.returncode == -signal.SIGKILL
    getattr(rlhf, command)(**settings, out=tmp_path / "killed")
    tiny.assert_identical(tmp_path / "whole", tmp_path / "killed")


def test_a_finished_run_does_nothing_again_but_can_be_given_more_steps(rl, tmp_path):
    settings = rl | {"schedule": "constant", "eval_every": 2}
    first = rlhf.ppo(**settings, out=tmp_path / "grown")
    assert rlhf.ppo(**settings, out=tmp_path / "grown", callbacks=at_step(1, crash)) == first
    for name in ("grown", "whole"):
        rlhf.ppo(**settings | {"steps": 6}, out=tmp_path / name)
    torch.testing.assert_close(tiny.weights(tmp_path / "grown"), tiny.weights(tmp_path / "whole"), atol=0, rtol=0)
    with pytest.raises(UserError, match="already at step 6"):
        rlhf.ppo(**settings, out=tmp_path / "grown")


@pytest.mark.parametrize("command", COMMANDS)
def test_the_saved_config_reruns_the_job(jobs, command, tmp_path):
    getattr(rlhf, command)(**jobs[command], out=tmp_path / "first")
    getattr(rlhf, command)(tmp_path / "first" / "config.yaml", out=tmp_path / "second")
    tiny.assert_identical(tmp_path / "first", tmp_path / "second")


def test_other_settings_data_or_weights_are_refused_with_the_difference(rl, model, tmp_path):
    settings = rl | {"data": shutil.copy(rl["data"], tmp_path), "model": shutil.copytree(rl["model"], tmp_path / "m")}
    rlhf.grpo(**settings, out=tmp_path / "run")
    before = {path: path.read_bytes() for path in (tmp_path / "run").rglob("*") if path.is_file()}
    rlhf.grpo(**rl, out=tmp_path / "run")  # the same contents in other places
    with pytest.raises(UserError, match=r"kl_coef: was 0\.05, is now 0\.2"):
        rlhf.grpo(**settings, kl_coef=0.2, out=tmp_path / "run")
    (tmp_path / "prompts.jsonl").write_text((tmp_path / "prompts.jsonl").read_text().replace("Item 7", "Thing 7"))
    shutil.copytree(model(seed=1), tmp_path / "m", dirs_exist_ok=True)
    with pytest.raises(UserError, match=r"(?s)data: was 80 rows.*model: was"):
        rlhf.grpo(**settings, out=tmp_path / "run")
    assert before == {path: path.read_bytes() for path in before}


def test_a_second_live_run_is_refused(rl, tmp_path):
    with rlhf.online(**rl, out=tmp_path), pytest.raises(UserError, match="another run is using"):
        rlhf.grpo(**rl, out=tmp_path)


@pytest.mark.parametrize("name", ["config.yaml", "model/notes.txt", "run.json"])
def test_nothing_of_the_users_is_overwritten(rl, name, tmp_path):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    with pytest.raises(UserError, match=name.split("/")[0]):
        rlhf.grpo(**rl, out=tmp_path)
    assert (tmp_path / name).read_text() == "mine"


def test_a_full_disk_leaves_the_last_checkpoint_whole(rl, tmp_path, monkeypatch):
    def fill_up(tensors, path):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    settings = rl | {"save_every": 1, "keep_checkpoints": 1}
    with pytest.raises(UserError, match="No space left"):
        rlhf.grpo(
            **settings,
            out=tmp_path / "full",
            callbacks=at_step(1, lambda: monkeypatch.setattr(checkpoints, "save_file", fill_up)),
        )
    assert listing(tmp_path / "full" / "checkpoints") == ["step-00000001"]
    monkeypatch.undo()
    for name in ("full", "whole"):
        rlhf.grpo(**settings, out=tmp_path / name)
    tiny.assert_identical(tmp_path / "full", tmp_path / "whole")


def test_a_checkpoint_is_safetensors_and_json_with_a_version_that_is_checked(rl, tmp_path):
    rlhf.grpo(**rl, out=tmp_path)
    folder = tmp_path / "checkpoints" / "step-00000003"
    assert (listing(folder)) == ["state.json", "tensors.safetensors"]
    (folder / "state.json").write_text(json.dumps(json.loads((folder / "state.json").read_text()) | {"format": 99}))
    with pytest.raises(UserError, match="has format 99"):
        rlhf.grpo(**rl | {"steps": 4}, out=tmp_path)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (lambda count: 1 / 0, "raised ZeroDivisionError"),
        (lambda count: [1.0], "returned 1 scores for 9"),
        (lambda count: None, "must return a list"),
        (lambda count: [math.nan] * count, "None or NaN"),
    ],
)
def test_a_broken_reward_stops_the_run_with_its_state_saved(rl, fault, cause, tmp_path):
    calls = []

    def flaky(completion_ids):
        calls.append(1)
        return fault(len(completion_ids)) if len(calls) == 3 else [ids[0] / 100 for ids in completion_ids]

    with pytest.raises(UserError, match=f"(?s){cause}.*Step 2 is saved"):
        rlhf.grpo(**rl | {"reward": flaky}, out=tmp_path / "broken")
    for name in ("broken", "whole"):
        rlhf.grpo(**rl | {"reward": flaky}, out=tmp_path / name)
    tiny.assert_identical(tmp_path / "broken", tmp_path / "whole")


@pytest.mark.parametrize("command", ["sft", "grpo"])
def test_running_out_of_memory_lowers_the_budget_and_keeps_the_gradient(jobs, command, tmp_path, monkeypatch, capsys):
    settings, read, passes = (
        jobs[command] | {"steps": 1, "micro_batch_tokens": 64} | ({"batch_size": 30} if command == "sft" else {}),
        Policy.read,
        [],
    )
    getattr(rlhf, command)(**settings, out=tmp_path / "roomy")

    def cramped(self, *args, **options):
        passes.append(torch.is_grad_enabled())
        if passes[-1] and sum(passes) == 2:  # after one micro-batch has already added its gradient
            raise torch.OutOfMemoryError
        return read(self, *args, **options)

    monkeypatch.setattr(Policy, "read", cramped)
    getattr(rlhf, command)(**settings, out=tmp_path / "cramped")
    assert "a micro-batch now holds 32 tokens" in capsys.readouterr().out
    torch.testing.assert_close(
        *(tiny.first_gradient(tmp_path / name) for name in ("roomy", "cramped")), atol=1e-5, rtol=1e-3
    )


def test_prompts_without_room_for_a_reply_are_dealt_with_before_training(rl, model, tmp_path, capsys):
    rows = tiny.write_rows(tmp_path / "p.jsonl", [{"prompt": "x" * length} for length in (24, 25)])
    settings = rl | {"model": model("gpt2", max_position_embeddings=32), "data": rows, "held_out": 0}
    rlhf.grpo(**settings, out=tmp_path / "fits")
    assert "1 prompts kept, 1 dropped (too long)" in capsys.readouterr().out
    with pytest.raises(UserError, match="no room for a prompt"):
        rlhf.grpo(**settings | {"max_new_tokens": 32}, out=tmp_path / "not")


def test_a_finished_model_outlives_its_deleted_checkpoints(rl, tmp_path):
    rlhf.grpo(**rl, out=tmp_path)
    shutil.rmtree(tmp_path / "checkpoints")
    with pytest.raises(UserError, match="no checkpoint to go on from"):
        rlhf.grpo(**rl | {"steps": 1}, out=tmp_path)
    assert len(tiny.metrics(tmp_path)) == 3


def test_a_check_that_failed_is_made_on_resume(rl, tmp_path):
    calls = []

    def judge(completion_ids):
        calls.append(1)
        return [len(ids) / (len(calls) != 1) for ids in completion_ids]

    with pytest.raises(UserError, match="ZeroDivisionError"):
        rlhf.grpo(**rl, judge=judge, out=tmp_path / "broken")
    results = [rlhf.grpo(**rl, judge=judge, out=tmp_path / name) for name in ("broken", "whole")]
    assert results[0].summary == results[1].summary and "validation_judge" in results[0].summary
    assert tiny.metrics(tmp_path / "broken") == tiny.metrics(tmp_path / "whole")


def test_a_step_that_fails_between_its_updates_is_not_saved(rl, tmp_path, monkeypatch):
    accumulate, calls = Updater.accumulate, []

    def fail_once(self, terms):
        calls.append(1)
        if len(calls) == 4:  # the second epoch of the second step
            raise UserError("out of GPU memory")
        return accumulate(self, terms)

    monkeypatch.setattr(Updater, "accumulate", fail_once)
    with pytest.raises(UserError, match="out of GPU memory"):
        rlhf.ppo(**rl, out=tmp_path / "broken")
    for name in ("broken", "whole"):
        rlhf.ppo(**rl, out=tmp_path / name)
    tiny.assert_identical(tmp_path / "broken", tmp_path / "whole")


def test_another_algorithm_on_a_saved_config_takes_effect(rl, tmp_path):
    rlhf.grpo(**rl, out=tmp_path / "first")
    rlhf.grpo(tmp_path / "first" / "config.yaml", algorithm="gspo", out=tmp_path / "second")
    rlhf.grpo(**rl, algorithm="gspo", out=tmp_path / "direct")
    tiny.assert_identical(tmp_path / "second", tmp_path / "direct")


def test_scores_of_a_changed_reward_are_never_the_old_ones(files, tmp_path):
    def score(reward, out):
        return rlhf.score(reward=reward, data=files["demonstrations"], out=tmp_path / out).summary["mean_score"]

    assert score(lambda prompts: [1] * len(prompts), "object") == 1
    with pytest.raises(UserError, match="reward code: was"):
        score(lambda prompts: [2] * len(prompts), "object")
    (tmp_path / "r.py").write_text("def f(prompts): return [1] * len(prompts)")
    assert score(f"{tmp_path}/r.py:f", "file") == 1
    (tmp_path / "r.py").write_text("def f(prompts): return [22] * len(prompts)")
    with pytest.raises(UserError, match="reward code: was"):
        score(f"{tmp_path}/r.py:f", "file")
