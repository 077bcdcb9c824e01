"""A stored result keeps its meaning: a job is tied to its code and templates, and an adapter to its base."""

import json
import shutil
import signal
from functools import partial

import pytest

import rlhf
from rlhf.errors import Interrupted, UserError
from rlhf.runtime import migrations
from tests import tiny

FIRST_TOKEN = "def f(completion_ids): return [{} + ids[0] % 2 for ids in completion_ids]"


def scaled(completion_ids, scale):
    return [scale * ids[0] for ids in completion_ids]


@pytest.mark.parametrize("steps", [3, 5])
def test_a_finished_run_is_another_job_once_its_reward_is_edited(rl, steps, tmp_path):
    settings = rl | {"reward": f"{tmp_path}/r.py:f", "out": tmp_path / "out"}
    (tmp_path / "r.py").write_text(FIRST_TOKEN.format(1))
    first = rlhf.grpo(**settings)
    (tmp_path / "r.py").write_text(FIRST_TOKEN.format(1) + "  # a comment changes nothing")
    assert rlhf.grpo(**settings) == first
    (tmp_path / "r.py").write_text(FIRST_TOKEN.format(2))
    with pytest.raises(UserError, match="reward code: was"):
        rlhf.grpo(**settings | {"steps": steps})


def test_another_partial_is_another_job_and_an_equal_one_is_not(rl, tmp_path):
    first = rlhf.grpo(**rl | {"reward": partial(scaled, scale=1)}, out=tmp_path)
    assert rlhf.grpo(**rl | {"reward": partial(scaled, scale=1)}, out=tmp_path) == first
    with pytest.raises(UserError, match="reward code: was"):
        rlhf.grpo(**rl | {"reward": partial(scaled, scale=-1)}, out=tmp_path)


def test_a_reward_that_keeps_a_cache_is_still_the_same_after_a_run(rl, tmp_path):
    cache = {}

    def cached(completion_ids):
        return [cache.setdefault(ids[0], ids[0] / 100) for ids in completion_ids]

    for steps in (2, 3):
        assert rlhf.grpo(**rl | {"reward": cached, "steps": steps}, out=tmp_path).summary["steps"] == steps


@pytest.mark.parametrize("finished_before", [False, True])
def test_a_mended_reward_resumes_and_its_old_scores_choose_nothing(rl, finished_before, tmp_path):
    settings = rl | {"reward": f"{tmp_path}/r.py:f", "held_out": 0.4, "eval_every": 2, "out": tmp_path / "out"}
    (tmp_path / "r.py").write_text(FIRST_TOKEN.format(100))
    if finished_before:
        rlhf.grpo(**settings | {"steps": 2})
    with pytest.raises(Interrupted):
        stop = [lambda metrics: metrics["step"] == 3 and signal.raise_signal(signal.SIGTERM)]
        rlhf.grpo(**settings | {"steps": 4}, callbacks=stop)
    (tmp_path / "r.py").write_text(FIRST_TOKEN.format(-99))
    with pytest.raises(UserError, match="already at step 3"):  # and not "already finished"
        rlhf.grpo(**settings | {"steps": 2})
    summary = rlhf.grpo(**settings | {"steps": 4}).summary
    assert (summary["exported_step"], summary["code_changed_after_steps"]) == (4, [3])
    assert summary["validation_reward"] < 0


def test_an_edited_chat_template_is_another_job_in_a_file_or_in_the_model(jobs, model, tmp_path):
    (template := tmp_path / "t.jinja").write_text(tiny.TEMPLATE)
    folder = shutil.copytree(model(chat=True), tmp_path / "m")
    for name, (change, file) in {
        "chat_template text": ({"chat_template": template}, template),
        "model config, tokenizer and template": ({"model": folder}, folder / "chat_template.jinja"),
    }.items():
        rlhf.sft(**jobs["sft"] | change, out=tmp_path / name)
        file.write_text("Hello " + file.read_text())
        with pytest.raises(UserError, match=f"{name}: was"):
            rlhf.sft(**jobs["sft"] | change, out=tmp_path / name)


def test_an_adapter_is_refused_once_its_base_has_been_trained_further(jobs, scoring, tmp_path):
    base = rlhf.sft(**jobs["sft"], out=tmp_path / "base").model
    adapter = rlhf.dpo(**jobs["dpo"] | {"model": base}, out=tmp_path / "dpo").out / "adapter"
    rlhf.evaluate(**scoring | {"model": adapter}, out=tmp_path / "eval")
    rlhf.sft(**jobs["sft"] | {"steps": 5}, out=tmp_path / "base")
    with pytest.raises(UserError, match="was trained on other weights"):
        rlhf.chat(model=shutil.copytree(adapter, tmp_path / "moved"))
    (adapter / "rlhf_lineage.json").unlink()  # as another toolkit's adapter, it still has no old result to be given
    (adapter.parent / "run.json").unlink()
    with pytest.raises(UserError, match="holds another job"):
        rlhf.evaluate(**scoring | {"model": adapter}, out=tmp_path / "eval")


def test_a_setting_that_a_stored_job_lacks_counts_as_what_that_job_did(jobs, tmp_path, monkeypatch):
    settings = jobs["sft"] | {"out": tmp_path}
    first = rlhf.sft(**settings)
    record = json.loads((tmp_path / "run.json").read_text())
    record["identity"]["rows_a_step"] = record["identity"].pop("batch_size")
    del record["identity"]["max_grad_norm"]
    (tmp_path / "run.json").write_text(json.dumps(record))
    with pytest.raises(UserError, match="batch_size: was 16, is now 5"):
        rlhf.sft(**settings)
    monkeypatch.setitem(migrations.RENAMED_SETTINGS, "rows_a_step", "batch_size")
    assert rlhf.sft(**settings) == first
    with pytest.raises(UserError, match=r"max_grad_norm: was 1\.0, is now 2\.0"):
        rlhf.sft(**settings, max_grad_norm=2)
    monkeypatch.setitem(migrations.EARLIER_BEHAVIOUR, "max_grad_norm", 2.0)
    assert rlhf.sft(**settings, max_grad_norm=2) == first
