"""The docs' examples run, and their commands and links are real."""

import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest

from rlhf.cli import main, parse
from rlhf.config.chain import plan
from rlhf.config.commands import COMMANDS
from rlhf.config.files import read_config
from rlhf.config.validation import resolve

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}


def fenced(page):
    return re.findall(r"^```(\w*)\n(.*?)^```", PAGES[page].read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def blocks(page, language):
    return [code for kind, code in fenced(page) if kind == language]


def commands(page):
    return re.findall(r"\brlhf (\w.*)", "".join(blocks(page, "")).replace("\\\n", ""))


QUICK = [line for page in PAGES for line in commands(page) if re.search(r"^inspect |^recipe |--steps 2 ", line)]


@pytest.mark.parametrize("line", QUICK)
def test_quick_commands_run_as_written(line, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "data", tmp_path / "data")
    monkeypatch.chdir(tmp_path)
    assert main(shlex.split(line)) == 0


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")])
def test_python_examples_run_as_written(page, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "data", tmp_path / "data")
    (tmp_path / "stack.json").write_text('[{"question": "Q", "response_j": "A", "response_k": "B"}]')
    (tmp_path / "votes.csv").write_text("prompt,left,right,vote\nQ,A,B,1\n")
    monkeypatch.chdir(tmp_path)
    for code in blocks(page, "python"):
        exec(code, {})


def test_the_daily_loop_goes_as_its_page_says(tmp_path, monkeypatch, capsys):
    shutil.copytree(ROOT / "data", tmp_path / "data")
    monkeypatch.chdir(tmp_path)
    shown, statuses = "", []
    for kind, code in fenced("loop.md"):
        if code.startswith("# rewards.py"):
            (tmp_path / "rewards.py").write_text(code)
        elif kind == "":
            statuses += [main(shlex.split(line)[1:]) for line in code.replace("\\\n", "").splitlines()]
            shown = "".join(capsys.readouterr())
        elif kind == "text":
            assert code.strip() in shown
    assert statuses[0] == 1 and not any(statuses[1:])
    assert "learning_rate" in (tmp_path / "runs/both.html").read_text() and (tmp_path / "shipped/config.json").exists()


@pytest.mark.parametrize("page", PAGES)
def test_commands_have_valid_settings_and_links_lead_somewhere(page, monkeypatch):
    monkeypatch.chdir(ROOT)
    for line in commands(page) if page != "loop.md" else ():  # whose commands need each other, and are run above
        command, flags = parse(shlex.split(line, comments=True))
        file = read_config(flags.pop("config")) if "config" in flags else {}
        assert plan(file, flags) if command == "run" else resolve(COMMANDS[command], file, flags)
    for target in re.findall(r"\]\((?!http)([^)#]+)", PAGES[page].read_text(encoding="utf-8")):
        assert (PAGES[page].parent / target).exists()


def test_the_settings_page_is_current():
    generator = runpy.run_path(str(ROOT / "docs" / "make_settings.py"))
    assert generator["page"]() == generator["PAGE"].read_text(encoding="utf-8")
    assert generator["keywords"]() == generator["KEYWORDS"].read_text(encoding="utf-8")
