import json

import pytest

import rlhf
from rlhf import data
from rlhf.errors import UserError
from tests import tiny


def evaluate(rl, out, **settings):
    shared = {name: rl[name] for name in ("model", "reward", "data", "max_new_tokens")} | {"reference": rl["model"]}
    rlhf.evaluate(**shared | settings, out=out)
    return json.loads((out / "report.json").read_text())


def test_a_model_compared_with_itself_is_not_shown_to_be_better(rl, tmp_path):
    report = evaluate(rl, tmp_path)
    assert (report["verdict"], report["kl"]["value"]) == ("not shown to be better", 0)
    assert report["win_rate"]["low"] < 0.5 < report["win_rate"]["high"]


def test_a_model_trained_to_pad_its_replies_is_suspected_of_gaming(rl, tmp_path):
    def length(completion_ids):
        return list(map(len, completion_ids))

    settings = rl | {"reward": length, "max_new_tokens": 24}
    trained = rlhf.grpo(
        **settings | {"steps": 30, "samples_per_prompt": 8}, lora_rank=0, kl_coef=0.01, out=tmp_path / "rl"
    )
    report = evaluate(
        settings,
        tmp_path / "eval",
        model=trained.model,
        data=tiny.write_rows(tmp_path / "new.jsonl", [{"prompt": f"Item {n}:"} for n in range(100, 164)]),
    )
    assert report["verdict"] == "suspected of gaming the reward" and "length" in report["flags"]


def test_prompts_that_any_stage_trained_on_are_left_out(rl, jobs, files, tmp_path):
    asked = []

    def record(prompts):
        asked.extend(prompts)
        return list(range(len(prompts)))

    first_rows = tiny.read_rows(files["demonstrations"])[:30]
    sft = rlhf.sft(
        model=rl["model"], data=tiny.write_rows(tmp_path / "d.jsonl", first_rows), held_out=0, out=tmp_path / "sft"
    )
    trained = rlhf.grpo(**rl | {"model": sft.model, "reward": record}, eval_every=3, out=tmp_path / "rl")
    seen = set(asked) | {row["prompt"] for row in first_rows}
    asked.clear()
    report = evaluate(rl, tmp_path / "eval", model=[trained.model, sft.model], reward=record)
    assert set(asked) == {row["prompt"] for row in tiny.read_rows(rl["data"])} - seen
    assert [each["name"] for each in report["models"]] == ["rl", "sft"]

    report = evaluate(rl, tmp_path / "seen", model=sft.model, data=tmp_path / "d.jsonl")
    assert "NOT HELD OUT" in report["notes"]["prompts used"]
    assert "may not be held out" in evaluate(rl, tmp_path / "unknown", max_prompts=2)["notes"]["prompts used"]


def test_perplexity_is_that_of_the_held_out_replies(rl, tmp_path):
    rows = tiny.write_rows(tmp_path / "d.jsonl", [{"prompt": "Say", "completion": " this"}])
    transcript = data.Transcript((*tiny.tokenizer().encode("Say this"), 0), ((3, 9),))
    expected = tiny.stock_logprobs(tiny.stock(rl["model"]), transcript).mean().neg().exp().item()
    assert evaluate(rl, tmp_path / "eval", text=rows, max_prompts=2)["perplexity"] == pytest.approx(expected, rel=1e-4)


def test_a_reference_with_another_vocabulary_is_refused(rl, tmp_path):
    other = tiny.save(tmp_path / "other")
    tiny.tokenizer(reverse=True).save_pretrained(other)
    with pytest.raises(UserError, match="different vocabularies"):
        evaluate(rl, tmp_path / "eval", reference=other)
    with pytest.raises(UserError, match="different vocabularies"):
        rlhf.chat(model=rl["model"], reference=other)


def test_pairs_are_ranked_by_the_reward_and_scoring_agrees(rl, tmp_path):
    shared = {name: rl[name] for name in ("model", "reward", "data", "max_new_tokens")}
    made = rlhf.pairs(**shared, max_prompts=10, min_gap=0.05, out=tmp_path / "pairs")
    rows = tiny.read_rows(made.out / "pairs.jsonl")
    assert len(rows) + sum(made.summary["left_out"].values()) == 10 * 6
    assert all(row["chosen_reward"] > row["rejected_reward"] + 0.05 for row in rows)
    scored = rlhf.score(reward=rl["reward"], data=made.out / "pairs.jsonl", out=tmp_path / "scores")
    assert scored.summary["accuracy"] == 1
    assert json.loads((scored.out / "report.json").read_text())["confidence"] is None  # a function claims none
    assert [row["chosen_score"] for row in tiny.read_rows(scored.out / "scores.jsonl")] == [
        row["chosen_reward"] for row in rows
    ]


def test_demonstrations_are_scored_row_by_row(files, tmp_path):
    rlhf.score(
        reward=lambda completions: [len(each) for each in completions], data=files["demonstrations"], out=tmp_path
    )
    expected = [row | {"score": len(row["completion"])} for row in tiny.read_rows(files["demonstrations"])]
    assert tiny.read_rows(tmp_path / "scores.jsonl") == expected


def test_scores_are_not_kept_once_the_rewards_module_has_changed(files, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    settings = {"reward": "my_reward:rate", "data": files["demonstrations"], "out": tmp_path / "out"}
    (tmp_path / "my_reward.py").write_text("def rate(completions): return [1] * len(completions)")
    rlhf.score(**settings)
    (tmp_path / "my_reward.py").write_text("def rate(completions): return [2] * len(completions)")
    with pytest.raises(UserError, match="holds another job"):
        rlhf.score(**settings)
