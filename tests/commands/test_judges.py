import json
import shutil

import numpy as np
import pytest

import rlhf
from rlhf.cli import main
from rlhf.errors import UserError
from tests import tiny
from tests.mock_endpoint import COMPARING, GRADING, answer, prefers_the_longer, serving, write_rubric


def grades_by_length(question):
    return answer(str(1 + len(question) % 3))


@pytest.fixture
def sampling(rl):
    return {name: rl[name] for name in ("model", "data", "max_new_tokens")}


def test_a_local_judge_trains_and_its_rubric_and_model_identify_the_job(rl, model, tmp_path, capsys):
    folder = shutil.copytree(model(chat=True), tmp_path / "judge")

    def train(**changes):
        rubric = write_rubric(tmp_path / "taste.yaml", model="judge", **GRADING | changes)
        assert main(["grpo", *tiny.flags(rl | {"reward": rubric, "steps": 1, "out": tmp_path / "run"})]) in (0, 1)
        return "".join(capsys.readouterr())

    assert "exported" in train()
    assert 1 < tiny.metrics(tmp_path / "run")[0]["reward"] < 3
    assert "already finished" in train()
    assert "reward code: was" in train(rubric="Be strict. {completion}")
    shutil.copy(f"{model(chat=True, seed=1)}/model.safetensors", folder)
    assert "reward code: was" in train()


def test_a_run_that_an_endpoint_stopped_resumes_without_paying_again_and_holds_no_key(rl, tmp_path, monkeypatch):
    monkeypatch.setenv("MY_KEY", "sk-test-0123456789")

    def respond(question):
        return (402, {}, "out of credit") if len(server.requests) == 14 else grades_by_length(question)

    with serving(respond) as server:
        values = {"endpoint": server.url, "api_key_env": "MY_KEY", "concurrency": 1}
        settings = rl | {"reward": write_rubric(tmp_path / "r.yaml", model="m", **values, **GRADING), "held_out": 0}
        with pytest.raises(UserError, match=r"(?s)out of credit.*Step 1 is saved"):
            rlhf.grpo(**settings, out=tmp_path / "run")
        rlhf.grpo(**settings, out=tmp_path / "run")
    asked = [repr(request["messages"]) for request in server.requests]
    assert len(asked) == len({*asked}) + 1 > 14
    assert not any(b"sk-test" in file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())


def test_comparisons_label_pairs_and_the_unreadable_are_reported(sampling, tmp_path, capsys):
    with serving(lambda question: answer("?") if "!!!" in question else prefers_the_longer(question)) as server:
        rubric = write_rubric(tmp_path / "r.yaml", model="m", endpoint=server.url, **COMPARING)
        rlhf.pairs(**sampling, reward=rubric, max_prompts=12, samples_per_prompt=2, out=tmp_path / "run")
    rows = tiny.read_rows(tmp_path / "run" / "pairs.jsonl")
    assert rows and all(len(row["chosen"]) > len(row["rejected"]) and "!!!" not in row["prompt"] for row in rows)
    unreadable = sum("!!!" in request["messages"][0]["content"] for request in server.requests)
    assert f"no grade in {unreadable} cases" in capsys.readouterr().out


def test_comparisons_score_preferences_and_are_refused_where_there_is_nothing_to_compare(sampling, files, tmp_path):
    with serving(prefers_the_longer) as server:
        rubric = write_rubric(tmp_path / "r.yaml", model="m", endpoint=server.url, **COMPARING)
        with pytest.raises(UserError, match="samples_per_prompt must be 2"):
            rlhf.sample(**sampling, reward=rubric, samples_per_prompt=1, out=tmp_path / "sample")
        with pytest.raises(UserError, match="only a file of preferences"):
            rlhf.score(reward=rubric, data=files["demonstrations"], out=tmp_path / "score")
        assert not server.requests
        pairs = [{"prompt": f"Q{at}", "chosen": " a" * (2 + at), "rejected": " b"} for at in range(4)]
        rlhf.score(reward=rubric, data=pairs, out=tmp_path / "score")
    assert json.loads((tmp_path / "score" / "run.json").read_text())["finished"]["summary"]["accuracy"] == 1


@pytest.mark.parametrize("samples", [1, 5])
def test_in_eval_a_comparing_judge_sets_the_model_against_the_reference(sampling, model, samples, tmp_path):
    def length(completions):
        return [len(text) for text in completions]

    brief = model(stops=list(range(30)), seed=1)
    settings = sampling | {"model": model(), "reference": brief, "max_prompts": 6, "samples_per_prompt": samples}
    with serving(prefers_the_longer) as server:
        rubric = write_rubric(tmp_path / "r.yaml", model="m", endpoint=server.url, **COMPARING)
        rlhf.evaluate(**settings, reward=length, judge=rubric, out=tmp_path / "run")
    rows = tiny.read_rows(tmp_path / "run" / "completions.jsonl")
    for row in rows:
        opponents = [each["reward"] for each in rows if (each["model"], each["prompt"]) == ("reference", row["prompt"])]
        assert row["judge"] == pytest.approx(0.5 + 0.3 * np.sign(row["reward"] - np.array(opponents[:4])).mean())
    assert any(abs(row["judge"] - 0.5) > 0.1 for row in rows if row["model"] != "reference")


def test_rl_by_comparisons_is_validated_against_the_start_also_after_a_resume(rl, tmp_path):
    with serving(lambda question: answer("?") if "Item 40" in question else prefers_the_longer(question)) as server:
        rubric = write_rubric(tmp_path / "r.yaml", model="m", endpoint=server.url, **COMPARING)
        settings = rl | {"reward": rubric, "steps": 2, "eval_every": 1, "max_new_tokens": 3}
        settings |= {"eval_data": [{"prompt": "Other:"}], "learning_rate": 0.1}
        rlhf.grpo(**settings, out=tmp_path / "whole")
        with pytest.raises(ZeroDivisionError):
            rlhf.grpo(**settings, out=tmp_path / "resumed", save_every=1, callbacks=[lambda row: 1 / (2 - row["step"])])
        rlhf.grpo(**settings, out=tmp_path / "resumed")
    rows = tiny.metrics(tmp_path / "whole")
    assert rows == tiny.metrics(tmp_path / "resumed")
    assert [row["reward"] for row in rows] == pytest.approx([0.5, 0.5]) and any("ungraded" in row for row in rows)
    assert all(abs(row["eval_reward"] - 0.5) > 0.005 for row in rows)
