import json
import signal

import pytest
import torch

import rlhf
from rlhf.cli import main
from rlhf.errors import Interrupted, UserError
from rlhf.runtime.ownership import log_stamp
from tests import tiny


@pytest.fixture
def sampling(rl, tmp_path, monkeypatch):
    monkeypatch.setattr("rlhf.commands.sample._COMPLETIONS_A_ROUND", 6)
    monkeypatch.setattr("rlhf.commands.sample._COMPLETIONS_A_ROUND_ON_A_GPU", 6)
    rows = [{"prompt": f"Item {number}:", "answer": number, "tokens": "theirs"} for number in range(7)]
    data = tiny.write_rows(tmp_path / "rows.jsonl", rows)
    return {"model": rl["model"], "data": data, "max_new_tokens": 6, "samples_per_prompt": 3}


def test_completions_come_with_their_columns_and_each_rewards_score(sampling, tmp_path, capsys):
    def size(completions):
        return [*map(len, completions)]

    def odd(completions, answer):
        return [each % 2 for each in answer]

    result = rlhf.sample(**sampling, reward=[size, odd], reward_weight=[1, 10], out=tmp_path / "out")
    rows = result.completions
    assert [(row["prompt"], row["answer"]) for row in rows] == [(f"Item {at // 3}:", at // 3) for at in range(21)]
    for row in rows:
        assert (row["reward/size"], row["reward/odd"]) == (len(row["completion"]), row["answer"] % 2)
        assert row["reward"] == row["reward/size"] + 10 * row["reward/odd"] and row["data/tokens"] == "theirs"
    varied = sum(len({row["reward"] for row in rows[at : at + 3]}) > 1 for at in range(0, 21, 3))
    assert result.summary["groups_with_signal"] == varied > 0
    assert f"{varied} of 7 groups would give a signal" in capsys.readouterr().out


def test_greedy_completions_are_those_of_generate_and_need_no_reward(sampling, tmp_path):
    settings = {name: sampling[name] for name in ("model", "data", "max_new_tokens")}
    assert main(["sample", *tiny.flags(settings | {"out": tmp_path / "out"}), "--greedy"]) == 0
    rows, model, tokenizer = (
        tiny.read_rows(tmp_path / "out/completions.jsonl"),
        tiny.stock(settings["model"]),
        tiny.tokenizer(),
    )
    assert len(rows) == 7 and "reward" not in rows[0]
    for row in rows:
        ids = torch.tensor([tokenizer.encode(row["prompt"])], device=model.device)
        expected = model.generate(ids, do_sample=False, max_new_tokens=6)[0, ids.shape[1] :]
        assert row["tokens"] == len(expected)
        assert row["completion"] == tokenizer.decode(
            expected[: len(expected) - row["stopped"]], skip_special_tokens=True
        )


def test_a_stopped_job_goes_on_where_it_was_and_no_other_job_replaces_it(sampling, tmp_path):
    asked = []

    def reward(prompts):
        asked.extend(prompts)
        if len(asked) == 21 + 18:
            signal.raise_signal(signal.SIGINT)
        return [0.0] * len(prompts)

    whole = rlhf.sample(**sampling, reward=reward, out=tmp_path / "whole")
    log = tmp_path / "parts" / "completions.jsonl"
    with pytest.raises(Interrupted):
        rlhf.sample(**sampling, reward=reward, out=log.parent)
    assert len(tiny.read_rows(log)) == 12
    with pytest.raises(UserError, match="holds another job"):
        rlhf.sample(**sampling, reward=reward, seed=1, out=log.parent)

    # A kill leaves the log unsealed, and may leave half a group and half a line.
    record = json.loads((log.parent / "run.json").read_text())
    record["files"][log.name] = [log_stamp(log.read_bytes().splitlines()[0])]
    (log.parent / "run.json").write_text(json.dumps(record))
    log.write_bytes(log.read_bytes() + b"".join((whole.out / log.name).read_bytes().splitlines(True)[12:14])[:-9])
    parts = rlhf.sample(**sampling, reward=reward, out=log.parent)
    assert len(asked) == 21 + 18 + 9
    assert log.read_bytes() == (whole.out / log.name).read_bytes() and parts.summary == whole.summary


def test_scores_of_a_reward_that_was_mended_are_not_mixed_with_earlier_ones(sampling, tmp_path):
    path = tmp_path / "mended.py"
    settings = sampling | {"reward": f"{path}:reward", "out": tmp_path / "out"}
    path.write_text("def reward(answer):\n    return [1 / (each - 5) for each in answer]\n")
    with pytest.raises(UserError, match="ZeroDivisionError"):
        rlhf.sample(**settings)
    path.write_text("def reward(answer):\n    return [float(each) for each in answer]\n")
    assert [row["reward"] for row in rlhf.sample(**settings).completions] == [at // 3 for at in range(21)]


def test_eval_keeps_all_its_completions_and_takes_greedy_decoding(scoring, tmp_path):
    result = rlhf.evaluate(**scoring, greedy=True, out=tmp_path)
    reference, model = result.completions[:4], result.completions[4:]
    assert {row["model"] for row in reference} == {"reference"} and len(model) == 4
    assert [row["completion"] for row in reference] == [row["completion"] for row in model]
    assert result.summary["win_rate"]["value"] == 0.5
    with pytest.raises(UserError, match="temperature would have no effect"):
        rlhf.evaluate(**scoring, greedy=True, temperature=0.5, out=tmp_path)
