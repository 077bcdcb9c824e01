import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from filelock import FileLock

import rlhf
from rlhf.cli import main
from rlhf.config.schema import OnlineSettings
from rlhf.evaluation import symptoms

STORED = Path(__file__).parent / "format_1"
AWKWARD = "</p><script>alert(1)</script>{{ 7*7 }} $\\frac{$ [/bold]\x1b[2J\u2028"


@pytest.fixture
def make_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "300")

    def make(name, steps=12, samples=(), metrics=None, **settings):
        (folder := tmp_path / name).mkdir(parents=True)
        (folder / "run.json").write_text(json.dumps({"format": 2, "identity": {"command": "rl"}, "finished": None}))
        (folder / "config.yaml").write_text(yaml.safe_dump({"out": name, "steps": 50, "seed": 0} | settings))
        lines = [{"step": step, "reward": step / 10} | (metrics or {}) for step in range(1, steps + 1)]
        for log, records in {"metrics.jsonl": lines, "samples.jsonl": samples}.items():
            text = "".join(json.dumps(each, ensure_ascii=False) + "\n" for each in records)
            (folder / log).write_text(text, encoding="utf-8")
        return folder

    return make


def page(path):
    return Path(path).read_text(encoding="utf-8")


def test_a_run_is_reported_while_it_trains(rl, tmp_path):
    out, live = tmp_path / "run", []
    rlhf.grpo(**rl | {"steps": 2}, out=out, callbacks=[lambda metrics: live.append(page(rlhf.report(out)))])
    assert "at step 1 of 2" in live[0]
    assert rlhf.report(out) == out / "curves.html"
    assert all(words in page(out / "curves.html") for words in ("finished at step 2", "Recent completions", "<svg"))


def test_runs_of_format_1_and_the_stages_of_a_chain_are_reported(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "300")
    shown = page(rlhf.report(*(STORED / name for name in ("sft", "reward", "ppo", "chain")), out=tmp_path / "a.html"))
    states = re.findall(r"^(\S+): too early to tell \((.*?step \d)", capsys.readouterr().out, re.MULTILINE)
    assert dict(states) == {
        "sft": "at step 3",
        "reward": "finished at step 1",
        "ppo": "at step 3",
        "chain/rl": "finished at step 2",
    }
    assert all(words in shown for words in ("<h2>SFT", "RL: Settings that differ", "Item 8:"))


def test_half_a_line_and_a_lock_are_no_obstacle_and_the_run_is_left_alone(make_run, capsys):
    samples = [{"step": step, "prompt": "Hi", "completion": f"{step}" * 400_000, "reward": None} for step in range(9)]
    run = make_run("live", samples=samples)
    for log in ("metrics.jsonl", "samples.jsonl"):
        with (run / log).open("ab") as file:
            file.write(b'{"step": 13, "prompt": "\xc3')
    with FileLock(run / ".rlhf-lock"):
        before = {file: file.read_bytes() for file in run.iterdir() if file.suffix}
        assert main(["report", "live"]) == 0
    assert {file: file.read_bytes() for file in run.iterdir() if file.suffix not in ("", ".html")} == before
    assert "live: learning (at step 12 of 50" in capsys.readouterr().out
    assert [step for step in range(9) if f"{step}" * 100 in page(run / "curves.html")] == [5, 6, 7, 8]


def test_only_settings_that_differ_are_listed(make_run, capsys):
    make_run("a/run", learning_rate=0.1)
    make_run("b/run", steps=0, learning_rate=0.2, kl_budget=3)
    assert main(["report", "a/run", "b/run", "a/../a/run"]) == 0
    said = " ".join(capsys.readouterr().out.split())
    assert "learning_rate 0.1 0.2 kl_budget – 3 a/run: learning" in said and "b/run: too early to tell" in said
    assert re.findall(r'<th scope="row">(\w+)', page("curves.html")) == ["learning_rate", "kl_budget"]


def test_transcripts_and_names_stay_text(make_run, capsys):
    call = {"type": "function", "function": {"name": AWKWARD, "arguments": AWKWARD}}
    turns = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "name": "add", "content": AWKWARD}]
    sample = {"prompt": [{"role": "user", "content": AWKWARD}], "completion": turns, f"reward/{AWKWARD}": 0}
    make_run("<script>", samples=[sample], metrics={f"reward/{AWKWARD}": 0}, model=AWKWARD)
    make_run("other")
    assert main(["report", "<script>"]) == main(["report", "<script>", "other"]) == 0
    shown, said = page("curves.html"), capsys.readouterr().out
    assert "<script" not in shown and "\x1b" not in shown + said
    assert "calls &lt;/p&gt;" in shown and "add returns" in shown and "add returns: </p><script>" in said


def test_only_its_own_unchanged_page_is_replaced(make_run):
    run = make_run("run", steps=0)
    for _ in range(2):
        rlhf.report("run")
    edited = page(run / "curves.html").replace("Training report", "My notes")
    for text in (edited, "mine", ""):
        (run / "curves.html").write_text(text, encoding="utf-8")
        with pytest.raises(rlhf.UserError, match="not written by rlhf report"):
            rlhf.report("run")
        assert page(run / "curves.html") == text


@pytest.mark.parametrize(
    ("out", "message"),
    [
        ("run/report.html", "kept for that run's own report"),
        ("run/prompts_seen.json", "must name an HTML file"),
        ("run", "must name an HTML file"),
        ("run/run.json/page.html", "cannot write"),
    ],
)
def test_a_place_that_the_run_needs_or_that_cannot_be_written_is_refused(make_run, out, message):
    make_run("run", steps=0)
    with pytest.raises(rlhf.UserError, match=message):
        rlhf.report("run", out=out)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("metrics.jsonl", '{"step": 1}\n{"ste\n{"step": 3}\n'),
        ("metrics.jsonl", '{"loss": 1}\n'),
        ("samples.jsonl", '{"prompt": "Hi", "completion": [3]}\n'),
        ("config.yaml", "- a: ["),
        ("run.json", '{"format": 2}'),
    ],
)
def test_a_damaged_file_is_named(make_run, name, text):
    (make_run("run") / name).write_text(text)
    with pytest.raises(rlhf.UserError, match=f"{name} is damaged"):
        rlhf.report("run")


def test_a_folder_without_curves_is_refused_with_the_cause(make_run):
    make_run("runs/first")
    shutil.copytree(STORED / "chain", "chain", ignore=shutil.ignore_patterns("rl"))
    causes = {"nowhere": "not a folder", "runs": "inside it: runs/first", "chain/eval": "trains nothing"}
    for place, cause in (causes | {"chain": "no training stage"}).items():
        with pytest.raises(rlhf.UserError, match=cause):
            rlhf.report(place)


def test_the_advice_names_real_settings():
    flags = set(re.findall(r"--(?:no-(?=speedups))?([a-z][a-z-]+)", page(symptoms.__file__)))
    assert {flag.replace("-", "_") for flag in flags} - OnlineSettings.model_fields.keys() <= {"epochs"}


def test_it_imports_no_slow_library(make_run):
    make_run("run")
    code = "import sys, rlhf.cli; assert rlhf.cli.main(['report', 'run']) == 0; print(*sys.modules)"
    ran = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert not {"torch", "datasets", "pandas"} & set(ran.stdout.split())
