import gc
import io
import json
import os
import subprocess
import sys

import pytest
import yaml

import rlhf
from rlhf.cli import main, parse
from rlhf.errors import UserError
from tests import tiny


@pytest.mark.parametrize(
    ("command", "changes", "cause"),
    [
        ("ppo", {"lerning_rate": 1}, "unknown setting lerning_rate (did you mean learning_rate?)"),
        ("ppo", {"data": "nowhere.jsonl"}, "nowhere.jsonl"),
        ("ppo", {"model": "./nowhere"}, "cannot load the model ./nowhere"),
        ("ppo", {"reward": "./nowhere"}, "cannot load the model ./nowhere"),
        ("ppo", {"config": "nothing"}, "neither a file nor a shipped recipe"),
        ("ppo", {"algorithm": "grpo"}, "the command is ppo"),
        ("ppo", {"columns": "prompt=question"}, "question"),
        ("ppo", {"max_length": 1000}, "context is 256"),
        ("sft", {}, "not demonstrations. Its columns are: prompt"),
        ("reward", {}, "not preferences. Its columns are: prompt"),
    ],
)
def test_bad_input_gets_one_line_that_names_the_cause_before_any_training(
    rl, command, changes, cause, tmp_path, capsys
):
    settings = rl if command == "ppo" else {name: rl[name] for name in ("model", "data")}
    assert main([command, *tiny.flags(settings | changes | {"out": tmp_path})]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
    assert not (tmp_path / "metrics.jsonl").exists()


@pytest.mark.parametrize("damage", ["model.safetensors", "config.json", "tokenizer.json"])
def test_a_damaged_model_is_named(rl, damage, tmp_path, capsys):
    folder = tiny.save(tmp_path / "broken")
    (tmp_path / "broken" / damage).write_text("nonsense")
    assert main(["grpo", *tiny.flags(rl | {"model": folder, "out": tmp_path / "out"})]) == 1
    assert capsys.readouterr().err.startswith(f"error: cannot load the model {folder}")


def test_a_models_own_code_runs_only_when_asked(rl, tmp_path, capsys):
    folder = tmp_path / "remote"
    tiny.save(folder)
    (folder / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = json.loads((folder / "config.json").read_text()) | {"model_type": "custom"}
    (folder / "config.json").write_text(json.dumps(config | {"auto_map": {"AutoConfig": "custom.Config"}}))
    assert main(["grpo", *tiny.flags(rl | {"model": folder, "out": tmp_path / "out"})]) == 1
    assert "custom code" in capsys.readouterr().err and not (tmp_path / "ran").exists()
    line = [sys.executable, "-m", "rlhf", "inspect", "--data", rl["data"], "--model", folder, "--trust-remote-code"]
    subprocess.run(line, capture_output=True, env=os.environ | {"HF_MODULES_CACHE": str(tmp_path / "modules")})
    assert (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "arguments", [["--help"], ["ppo", "--steps", "x"], ["run", "--config", "quickstart", "--rl.seed", "-"]]
)
def test_help_and_bad_settings_answer_without_loading_torch(arguments):
    code = "import atexit, sys; atexit.register(lambda: print('torch' in sys.modules))\n"
    code += f"from rlhf.cli import main; main({arguments})"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout.endswith("False\n")


@pytest.fixture
def recipe(rl, files, tmp_path):
    sections = {
        "sft": {"data": files["demonstrations"]},
        "pairs": {"data": files["prompts"], "reward": files["reward"], "max_prompts": 40},
        "reward": {},
        "rl": {"data": files["prompts"], "prompts_per_step": 2},
        "eval": {"judge": files["reward"], "max_prompts": 6},
    }
    (tmp_path / "recipe.yaml").write_text(
        yaml.safe_dump({"model": rl["model"], "steps": 2, "max_new_tokens": 6, **sections})
    )
    return ["run", "--config", str(tmp_path / "recipe.yaml"), "--out", str(tmp_path / "run")]


def test_a_recipe_runs_quietly_skips_finished_stages_and_takes_more_steps(recipe, tmp_path, capsys):
    out = tmp_path / "run"
    finished = subprocess.run([sys.executable, "-m", "rlhf", *recipe], capture_output=True, text=True)
    assert (finished.returncode, finished.stderr) == (0, "")
    assert "\x1b" not in finished.stdout and str(out / "report.html") in finished.stdout.splitlines()[-1]
    report = json.loads((out / "report.json").read_text())
    assert (report["prompts"], report["win_rate_by"]) == (6, "judge")

    assert main(recipe) == 0
    assert capsys.readouterr().out.count("already finished") == 5
    assert main([*recipe, "--steps", "3"]) == 1
    assert "use --rl.steps" in capsys.readouterr().err and len(tiny.metrics(out / "sft")) == 2
    assert main([*recipe, "--rl.steps", "3"]) == 0
    assert capsys.readouterr().out.count("already finished") == 3
    assert len(tiny.metrics(out)) == 3 and json.loads((out / "report.json").read_text())["kl"] != report["kl"]
    assert main(["run", "--config", str(out / "config.yaml"), "--out", str(tmp_path / "again")]) == 0
    assert tiny.metrics(tmp_path / "again")[0] == pytest.approx(tiny.metrics(out)[0], abs=1e-4)


@pytest.mark.parametrize(
    "flags", [["--eval.judge", "./nowhere"], ["--rl.data", "nowhere.csv"], ["--eval.judge", "nowhere.py:f"]]
)
def test_a_late_stages_bad_input_stops_a_recipe_before_its_first_stage(recipe, flags, tmp_path, capsys):
    assert main([*recipe, *flags]) == 1
    assert "nowhere" in capsys.readouterr().err and not (tmp_path / "run").exists()


def test_inspect_prints_json(files, model, capsys):
    assert main(["inspect", "--data", files["pairs"], "--model", model(), "--max-length", "22", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["kind"], found["rows"]) == ("preferences", 120)
    assert 0 < found["kept"] == 120 - found["dropped"]["too long"] and found["examples"]


def test_inspect_keeps_the_prompts_that_rl_would(rl, tmp_path, capsys):
    limits = {"max_length": 20, "max_new_tokens": 8}
    kept = rlhf.inspect(data=rl["data"], model=rl["model"], **limits, as_json=True).kept
    rlhf.grpo(**rl | limits, out=tmp_path)
    assert 0 < kept < 80 and f"{kept} prompts kept" in capsys.readouterr().out


@pytest.mark.parametrize("chat", [False, True])
def test_chat_answers_beside_the_reference_and_passes_on_no_control_codes(model, chat, capsys, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("Hello\n\nAgain\n"))
    assert (
        main(["chat", "--model", model(chat=chat), "--reference", model(chat=chat, seed=1), "--max-new-tokens", "80"])
        == 0
    )
    shown = capsys.readouterr().out
    assert shown.count("model: ") == shown.count("reference: ") == 2
    assert ("model: Hello" in shown) != chat
    assert "\\x" in shown and not any(ord(each) < 32 and each not in "\n\t" for each in shown)


def test_a_terminal_that_knows_only_ascii_gets_escapes_and_no_crash(tmp_path):
    rows = tiny.write_rows(tmp_path / "d.jsonl", [{"prompt": "café", "completion": "☕"}])
    line = [sys.executable, "-m", "rlhf", "inspect", "--data", rows]
    assert b"caf\\xe9" in subprocess.check_output(line, env=os.environ | {"PYTHONIOENCODING": "ascii"})


def test_a_closed_pipe_ends_the_command_quietly(files):
    line = [sys.executable, "-m", "rlhf", "inspect", "--json", "--data", files["pairs"]]
    with subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as child:
        child.stdout.close()
        assert child.stderr.read() == b""


def test_the_command_freezes_the_libraries_and_still_closes_a_reward_functions_file(files, tmp_path):
    (tmp_path / "logging_reward.py").write_text(
        "import gc\n"
        "log = open('log.txt', 'w')\n"
        "def reward(completions, **_):\n"
        "    print(gc.get_freeze_count(), gc.get_threshold(), file=log)\n"
        "    return [0.0] * len(completions)\n"
    )
    flags = ["--reward", "logging_reward.py:reward", "--data", files["pairs"], "--out", "out"]
    subprocess.run([sys.executable, "-m", "rlhf", "score", *flags], cwd=tmp_path, check=True)
    frozen, thresholds = (tmp_path / "log.txt").read_text().splitlines()[0].split(" ", 1)
    assert int(frozen) > 100_000
    assert thresholds == str(gc.get_threshold())


def test_a_repeated_value_is_kept_or_refused_and_never_lost():
    assert parse(["sft", "--columns", "unused=a", "--columns", "unused=b"])[1] == {"columns": {"unused": "a|b"}}
    for flags in (["--columns", "prompt=a", "prompt=b"], ["--sft-data", "a", "--sft-data", "b"]):
        with pytest.raises(UserError, match="given twice"):
            parse(["grpo", *flags])
