"""Tools and environments, through the commands."""

import os
import signal
import subprocess
import sys
from itertools import count

import pytest
import trl
from datasets import Dataset
from transformers import AutoTokenizer

import rlhf
from rlhf.cli import main
from rlhf.errors import UserError
from rlhf.rewards.importing import import_object
from tests import tiny
from tests.rollout import scripted

SHOP = '''
seen = []


async def price(item: str) -> int:
    """Prices.

    Args:
        item: What.
    """
    return {"tea": 3}[item]


class Till:
    def reset(self, owed, **_):
        self.owed, self.paid = owed, 0
        return " Pay."

    def pay(self, coins: int) -> str:
        """Pays.

        Args:
            coins: How many.
        """
        self.paid += coins
        return "Thanks."

    def get_reward(self):
        return -abs(self.owed - self.paid)


def polite(prompts, completions, completion_ids, environments, log_extra, log_metric, **_):
    seen.append((prompts[0][-1]["content"], completions, completion_ids, [each.get_reward() for each in environments]))
    log_extra("paid", [each.paid for each in environments])
    log_metric("tills", len(environments))
    return [float(each[-1]["content"] == "Bye.") for each in completions]
'''
WALK = """
import os, random, signal, time


class Walk:
    def reset(self, seed):
        self.place = seed % 5
        return f" at {self.place}"

    def step(self, text):
        time.sleep(random.random() / 200)
        log = os.environ.get("KILL_AT_LINE_3_OF")
        if log and os.path.exists(log) and open(log).read().count("\\n") >= 3:
            os.kill(os.getpid(), signal.SIGKILL)
        self.place += len(text) % 3
        return f" at {self.place}", len(text) % 4 / 4, self.place > 5, False, {}


class Silent:
    def reset(self):
        pass
"""


def shopping(template):
    def script(sample, turn):
        calls = [("price", {"item": ["tea", "cake"][sample]}), ("pay", {"coins": 3 + sample})]
        return [*(scripted.call(template, name, **arguments) for name, arguments in calls), "Bye."][turn]

    return script


@pytest.fixture
def shop(tmp_path):
    (file := tmp_path / "shop.py").write_text(SHOP)
    rows = [{"prompt": [{"role": "user", "content": "Buy tea."}], "owed": 3}]
    named = {"tools": [f"{file}:price"], "environment": f"{file}:Till", "reward": f"{file}:polite"}
    data = tiny.write_rows(tmp_path / "rows.jsonl", rows)
    return named | {"data": data, "samples_per_prompt": 2, "max_new_tokens": 100, "max_length": 2048}


@pytest.fixture
def walk(rl, tmp_path):
    (tmp_path / "walk.py").write_text(WALK)
    settings = {name: value for name, value in rl.items() if name != "reward"}
    return settings | {"environment": f"{tmp_path}/walk.py:Walk", "max_turns": 4}


def test_one_file_gives_the_same_episodes_here_and_in_trl(shop, tmp_path, monkeypatch, capsys):
    folder, script = scripted.save(tmp_path / "model", "qwen2_5"), shopping("qwen2_5")
    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")
    price, till, polite = map(import_object, (*shop["tools"], shop["environment"], shop["reward"]))
    sizes = {"num_generations": 2, "per_device_train_batch_size": 2, "max_completion_length": 600, "max_steps": 1}
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    trainer = trl.GRPOTrainer(
        folder,
        polite,
        trl.GRPOConfig(tmp_path / "trl", bf16=False, report_to=[], save_strategy="no", **sizes),
        Dataset.from_list(tiny.read_rows(shop["data"])),
        processing_class=tokenizer,
        tools=[price],
        environment_factory=till,
    )
    turns = count()

    def generate(*_, **__):
        turn = next(turns)
        return [[*tokenizer.encode(script(sample, turn)), tokenizer.eos_token_id] for sample in (0, 1)], None, None

    monkeypatch.setattr(trainer, "_generate_single_turn", generate)
    trainer.train()

    scripted.speak(monkeypatch, tokenizer, script, group_seed=3)
    flags = tiny.flags(shop | {"model": folder, "steps": 1, "prompts_per_step": 1, "held_out": 0})
    assert main(["grpo", *flags, "--out", str(tmp_path / "ours")]) == 0
    theirs, ours = polite.__globals__["seen"]
    assert ours == theirs and ours[3] == [0, -1] and "not used" not in capsys.readouterr().out
    (metrics,) = tiny.metrics(tmp_path / "ours")
    assert metrics["reward"] == trainer.state.log_history[0]["reward"] == 0.5 and metrics["grad_norm"] > 0
    names = ("turns", "tool_calls", "tool_errors", "tool_timeouts", "reward/Till", "tills")
    assert [metrics[name] for name in names] == [3, 2, 0.5, 0, -0.5, 2]
    samples = tiny.read_rows(tmp_path / "ours" / "samples.jsonl")
    assert [each["completion"] for each in samples] == ours[1] and [each["paid"] for each in samples] == [3, 4]


def test_a_run_with_an_environment_resumes_after_a_kill_bit_for_bit(walk, tmp_path):
    settings, killed = walk | {"steps": 5, "save_every": 2, "held_out": 0, "max_new_tokens": 24}, tmp_path / "killed"
    line = [sys.executable, "-m", "rlhf", "ppo", *tiny.flags(settings | {"out": killed})]
    trap = {"OMP_NUM_THREADS": "1", "KILL_AT_LINE_3_OF": str(killed / "metrics.jsonl")}
    assert subprocess.run(line, env=os.environ | trap, check=False).returncode == -signal.SIGKILL
    for out in (killed, tmp_path / "whole"):
        rlhf.ppo(**settings, out=out)
    tiny.assert_identical(tmp_path / "whole", killed)
    assert all(each["turns"] > 1 for each in tiny.metrics(killed))


def test_an_environments_code_identifies_the_job_and_reports_show_its_turns(walk, tmp_path):
    names = ("model", "data", "environment", "max_turns", "max_new_tokens")
    settings = {name: walk[name] for name in names} | {"max_prompts": 4, "out": tmp_path / "report"}
    rlhf.evaluate(**settings, reference=walk["model"])
    assert "Turns" in (tmp_path / "report" / "report.html").read_text()
    rlhf.sample(**settings | {"out": tmp_path / "samples"})
    assert any(each["reward"] for each in tiny.read_rows(tmp_path / "samples" / "completions.jsonl"))
    (tmp_path / "walk.py").write_text(WALK.replace("% 4 / 4", "+ 100"))
    with pytest.raises(UserError, match="environment_factory code"):
        rlhf.sample(**settings | {"out": tmp_path / "samples"})


@pytest.mark.parametrize("template", ["qwen3", "smollm2"])
def test_pairs_of_episodes_are_trained_as_they_were_sampled(shop, template, tmp_path, monkeypatch):
    folder = scripted.save(tmp_path / "model", template)
    renderer = rlhf.data.Renderer(AutoTokenizer.from_pretrained(folder))
    scripted.speak(monkeypatch, renderer.tokenizer, shopping(template), group_seed=2)
    rlhf.pairs(**shop, model=folder, out=tmp_path / "pairs")
    pairs = rlhf.data.load(str(tmp_path / "pairs" / "pairs.jsonl"))
    (pair,) = renderer.encode_comparisons(pairs.comparisons(), 2048, purpose="policy").items
    sampled = import_object(shop["reward"]).__globals__["seen"][0][2]
    for transcript, ids in zip(pair.transcripts, sampled, strict=True):
        assert list(transcript.ids[-len(ids) :]) == ids and "pay" in renderer.decode(transcript.ids[: -len(ids)])
    for command in (rlhf.dpo, rlhf.reward) if template == "smollm2" else ():
        options = {"steps": 1, "held_out": 0, "max_length": 2048, "out": tmp_path / command.__name__}
        command(model=folder, data=tmp_path / "pairs" / "pairs.jsonl", **options)


def test_what_cannot_work_is_refused(walk, rl, tmp_path):
    out = {"out": tmp_path / "out"}
    with pytest.raises(UserError, match="Silent gives no reward"):
        rlhf.grpo(**walk | out | {"environment": f"{tmp_path}/walk.py:Silent"})
    with pytest.raises(UserError, match="max_turns would have no effect"):
        rlhf.grpo(**rl | out, max_turns=3)
    with pytest.raises(UserError, match="max_new_tokens is more than max_episode_tokens"):
        rlhf.grpo(**walk | out, max_episode_tokens=3)
    with pytest.raises(UserError, match="takes environments, which are closed"):
        rlhf.grpo(**walk | out, judge=lambda environments: [0] * len(environments))
    with pytest.raises(UserError, match="raw text"):
        rlhf.pairs(**{name: walk[name] for name in ("model", "data", "environment")}, **out)


def test_a_recipe_gives_its_environment_to_the_report_and_takes_objects(walk, chain):
    section = {name: value for name, value in chain["rl"].items() if name != "reward"}
    section |= {"environment_factory": import_object(walk["environment"]), "max_turns": 2, "critic": "separate"}
    rlhf.run(**chain | {"rl": section, "algorithm": "ppo"})
    assert "Turns" in (chain["out"] / "report.html").read_text()


class Riddle:
    def reset(self, seed, level):
        self.number = seed % 1000 + 1 // level
        return f" {self.number}"

    def step(self, text):
        return "", self.number, True, False, {}


def test_eval_sets_all_models_the_same_problems_and_judges_no_failed_episode(scoring, tmp_path):
    rows = [{"prompt": "Play.", "level": level} for level in (0, 1, 1, 2)]
    settings = scoring | {"data": rows, "reward": [], "judge": lambda prompts: [1.0] * len(prompts)}
    result = rlhf.evaluate(**settings, environment_factory=Riddle, samples_per_prompt=1, out=tmp_path)
    reference, model = result.completions[:4], result.completions[4:]
    assert [row["reward"] for row in reference] == [row["reward"] for row in model]
    assert len({row["reward"] for row in model}) == 4
    assert [row["judge"] for row in model] == [None if row["level"] == 0 else 1 for row in model]


@pytest.mark.parametrize("command", ["grpo", "evaluate", "sample"])
def test_an_environment_that_never_works_stops_the_job_with_its_traceback(rl, command, tmp_path):
    settings = {"model": rl["model"], "data": [{"prompt": "Play.", "level": 0}], "environment_factory": Riddle}
    settings |= {"grpo": {"held_out": 0}, "evaluate": {"reference": rl["model"]}, "sample": {}}[command]
    with pytest.raises(UserError, match=r"(?s)episodes failed: Riddle.reset raised ZeroDiv.*1 // level"):
        getattr(rlhf, command)(**settings, max_new_tokens=4, out=tmp_path)
