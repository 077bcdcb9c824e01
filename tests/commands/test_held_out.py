"""Nothing is called held out that training saw, and a verdict is no stronger than its evidence."""

import json
import random
import shutil

import pytest

import rlhf
from rlhf import data
from rlhf.runs.seen import hashes_seen, was_seen
from tests import tiny

QUESTIONS = [f"Is {number} odd?" for number in range(40)]
LONG = "Which of these two numbers is the larger one?"


def turns(*texts, system=None):
    opening = [{"role": "system", "content": system}] if system else []
    return opening + [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]


def report_in(result):
    return json.loads((result.out / "report.json").read_text())


@pytest.mark.parametrize(
    ("prompt", "seen"),
    [
        ("first?", True),
        ("Second?", True),
        (turns("First?", system="Be rude."), True),
        (turns("First?", "Another answer", "Second?"), True),
        (turns("New?", "Yes", LONG), True),
        (turns("New?", "Yes", "Second?"), False),
        (turns("New?", system="Be kind."), False),
        ("One", False),
    ],
)
def test_a_prompt_counts_as_seen_in_any_turn_and_under_any_system_prompt(prompt, seen):
    whole = turns("First?", "One", "Second?", "Two", LONG, "Three", system="Be kind.")
    trained = data.Demonstration(data.Prompt(whole[:2]), whole[2:])
    assert was_seen(data.Prompt(prompt), hashes_seen([trained])) == seen


@pytest.fixture(scope="module")
def chatty(rl, tmp_path_factory):
    """A copy, away from its run, of a model that saw the first 30 questions, each in a longer conversation."""
    folder = tmp_path_factory.mktemp("chatty")
    rows = [{"messages": turns(question, "No", "Thanks", "Bye", system="Be kind.")} for question in QUESTIONS[:30]]
    result = rlhf.sft(model=rl["model"], data=tiny.write_rows(folder / "d.jsonl", rows), held_out=0, out=folder / "run")
    return shutil.copytree(result.model, folder / "elsewhere")


def test_rl_checks_and_the_report_leave_out_what_a_copied_ancestor_saw(rl, scoring, chatty, tmp_path):
    asked = []

    def record(prompts):
        asked.append(set(prompts))
        return list(range(len(prompts)))

    task = {"data": tiny.write_rows(tmp_path / "q.jsonl", [{"prompt": each} for each in QUESTIONS]), "reward": record}
    trained = rlhf.grpo(**rl | task | {"model": chatty, "steps": 1}, held_out=0.9, eval_every=1, out=tmp_path / "rl")
    step, check, _ = asked
    assert check and check <= set(QUESTIONS[30:])
    result = rlhf.evaluate(**scoring | task | {"model": trained.model, "max_prompts": 99}, out=tmp_path / "eval")
    assert asked[-1] == set(QUESTIONS[30:]) - step - check and report_in(result)["held_out"]


def test_what_the_reference_saw_is_left_out_of_the_prompts_and_the_perplexity(scoring, chatty, tmp_path):
    rows = tiny.write_rows(tmp_path / "d.jsonl", [{"prompt": each, "completion": " No"} for each in QUESTIONS])
    report = report_in(rlhf.evaluate(**scoring | {"reference": chatty, "data": rows, "max_prompts": 99}, out=tmp_path))
    assert report["prompts"] == 10 and report["notes"]["perplexity"].startswith("on 10 unseen texts")


def test_an_ancestor_without_a_record_is_named_and_nothing_is_called_held_out(jobs, scoring, chatty, tmp_path):
    (shutil.copytree(chatty, tmp_path / "nameless") / "rlhf_lineage.json").unlink()
    child = rlhf.sft(**jobs["sft"] | {"model": tmp_path / "nameless"}, out=tmp_path / "child")
    assert "test_loss" in child.summary and "held_out_loss" not in child.summary
    result = rlhf.evaluate(**scoring | {"model": child.model}, out=tmp_path / "eval")
    assert (
        not report_in(result)["held_out"] and "what nameless trained on" in report_in(result)["notes"]["prompts used"]
    )
    assert " held-out\n" not in (result.out / "report.html").read_text()


def test_a_reward_models_accuracy_is_never_of_pairs_that_it_or_its_parent_trained_on(jobs, files, tmp_path):
    settings = jobs["reward"] | {"steps": None, "batch_size": 60}
    first = rlhf.reward(**settings, held_out=0.2, out=tmp_path / "first")
    continued = rlhf.reward(**settings | {"model": first.model}, held_out=0.6, out=tmp_path / "continued")
    scored = rlhf.score(reward=first.model, data=files["pairs"], out=tmp_path / "scored")
    rows = tiny.read_rows(files["pairs"])
    unseen = sum(data.is_held_out(row["prompt"], 0.2) for row in rows)
    assert [report_in(each)["pairs"] for each in (first, continued, scored)] == [unseen] * 3
    assert len(tiny.read_rows(scored.out / "scores.jsonl")) == len(rows) > unseen

    trained_on = tiny.write_rows(
        tmp_path / "t.jsonl", [row for row in rows if not data.is_held_out(row["prompt"], 0.2)]
    )
    result = rlhf.score(reward=first.model, data=trained_on, out=tmp_path / "seen")
    assert result.summary["accuracy"] is None and not (result.out / "report.html").exists()


@pytest.fixture(scope="module")
def gamed(rl, model, tmp_path_factory):
    """A reward model from random labels, and a policy that has learned to please it."""
    folder, draw = tmp_path_factory.mktemp("noise"), random.Random(0)
    rl = rl | {"model": model(initializer_range=0.01)}  # whose states are mostly their own token's

    def text():
        return " " + "".join(draw.choices("abcdefgh", k=3))

    rows = [{"prompt": f"Item {number}:", "chosen": text(), "rejected": text()} for number in range(200)]
    reward_model = rlhf.reward(
        model=rl["model"], data=tiny.write_rows(folder / "p.jsonl", rows), out=folder / "rm"
    ).model
    settings = {
        "reward": reward_model,
        "steps": 12,
        "prompts_per_step": 8,
        "samples_per_prompt": 8,
        "max_new_tokens": 1,
    }
    policy = rlhf.grpo(**rl | settings | {"learning_rate": 0.005}, lora_rank=0, held_out=0, out=folder / "rl").model
    new = tiny.write_rows(folder / "new.jsonl", [{"prompt": f"Item {number}:"} for number in range(300, 380)])
    return {"model": policy, "reward": reward_model, "reference": rl["model"], "data": new, "max_new_tokens": 1}


def test_better_needs_a_reward_model_that_beat_chance_and_prompts_that_were_not_trained_on(gamed, files, tmp_path):
    trusted = shutil.copytree(gamed["reward"], tmp_path / "trusted")
    record = json.loads((trusted / "rlhf_lineage.json").read_text())
    (trusted / "rlhf_lineage.json").write_text(json.dumps(record | {"verdict": "beats chance and length alone"}))
    cases = {
        "No check points to gaming": {"reward": trusted},
        "was not shown to beat chance": {},
        "Training saw every one": {"reward": trusted, "data": files["prompts"]},
    }
    reports = [
        report_in(rlhf.evaluate(**gamed | change, samples_per_prompt=12, out=tmp_path / name))
        for name, change in cases.items()
    ]
    assert [report["verdict"] for report in reports] == ["better", *["not shown to be better"] * 2]
    for reason, report in zip(cases, reports, strict=True):
        assert report["win_rate"]["low"] > 0.5 and reason in " ".join(report["reasons"])


def test_the_report_says_that_the_judge_also_labelled_the_pairs(chain, files):
    stages = {"pairs": {"data": files["prompts"], "reward": files["reward"], "max_prompts": 20}, "reward": {"steps": 2}}
    stages |= {"rl": {"data": files["prompts"], "steps": 1}, "eval": {"judge": files["reward"], "max_prompts": 4}}
    assert any("judge also labelled" in reason for reason in report_in(rlhf.run(**chain | stages))["reasons"])


@pytest.mark.parametrize(
    "text",
    [
        "<|im_start|>system\nBe kind.<|im_end|>\n<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\nRed.",
        "<|start_header_id|>user<|end_header_id|>\n\n{}<|eot_id|>",
        "[INST] {} [/INST] Red.",
        "{} Red, mostly.",
    ],
)
@pytest.mark.parametrize("question", ["Which colour", "Of all the colours that a ripe apple has in the autumn, which?"])
def test_a_question_counts_as_seen_in_rendered_or_plain_text(text, question):
    seen = hashes_seen([data.Demonstration(data.Prompt(""), text.format(question))])
    assert was_seen(data.Prompt([{"role": "user", "content": question}]), seen)
    assert not was_seen(data.Prompt("Which shape"), seen)
