import io
import math
import sys
import threading
from types import SimpleNamespace

import pytest

from rlhf.runtime import console
from rlhf.runtime.console import Terminal

SAMPLE = {"prompt": "Two and two?", "completion": "Four.", "reward": 1.0, "stopped": True}
STEP = {"loss": 0.01, "reward": 0.5, "reward/format": 0.25, "reward/exact": 0.75, "kl": 1.5, "length": 31.25}
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 2, "b": 2}}}


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, looks=threading.Semaphore(0))

    def read():
        now = clock.now
        if threading.current_thread().name == "rlhf-heartbeat":
            clock.looks.release()
        return now

    def move_to(now):
        """Returns once the heartbeat has seen the new time, and acted on it."""
        clock.now = now
        while clock.looks.acquire(blocking=False):
            pass
        for _ in range(4):
            assert clock.looks.acquire(timeout=60)

    clock.move_to = move_to
    monkeypatch.setattr(console, "monotonic", read)
    monkeypatch.setattr(console, "_SECONDS_BETWEEN_LOOKS", 0.001)
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)
    return clock


def said(capsys, metrics, sample=None):
    with Terminal().progress("grpo", 0, 1) as advance:
        advance(1, metrics, sample)
    return capsys.readouterr().out.splitlines()


@pytest.mark.parametrize(
    ("metrics", "shown"),
    [
        (STEP | {"stopped": 0.75}, "reward 0.500  format 0.250  exact 0.750  KL 1.500  length 31.2  cut off 25%"),
        (
            {"turns": 2.5, "tool_errors": 0.25, "tool_timeouts": 0},
            "turns 2.50  tool errors 0.25",
        ),
        ({"loss": 0.6, "accuracy": 0.7, "grad_norm": 3}, "loss 0.600  accuracy 0.700"),
    ],
)
def test_a_line_has_the_figures_worth_watching(clock, capsys, metrics, shown):
    assert said(capsys, metrics) == [f"grpo 1/1  {shown}  0:00:00 left"]


def test_lines_and_completions_come_now_and_then_and_validation_always(clock, capsys):
    with Terminal().progress("grpo", 0, 100) as advance:
        for step in range(1, 101):
            clock.now = step
            advance(step, STEP | ({"eval_reward": 0.4, "eval_kl": 2, "eval_x": 1} if step in (2, 3) else {}), SAMPLE)
    lines = capsys.readouterr().out.splitlines()

    def steps(mark):
        return [int(line.split()[1].split("/")[0]) for line in lines if mark in line]

    assert steps(" left") == [*range(1, 100, 10), 100]
    assert steps("validation:  reward 0.400  KL 2.000  x 1.000") == [2, 3]
    assert steps("a completion with reward 1.000:") == [1, 61]
    assert lines[2:4] == ["    prompt: Two and two?", "    completion: Four."]


def test_turns_calls_and_results_each_get_a_line(clock, capsys):
    prompt = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Two and two?"}]
    completion = [
        {"role": "assistant", "content": None, "tool_calls": [CALL]},
        {"role": "tool", "name": "add", "content": "4"},
        {"role": "assistant", "content": "Four."},
        {"role": "user", "content": "Right."},
    ]
    assert said(capsys, {}, {"prompt": prompt, "completion": completion, "reward": math.nan, "stopped": False})[1:] == [
        "grpo 1/1  a completion with no reward, cut off:",
        "    prompt: Two and two?",
        '    calls add: {"a": 2, "b": 2}',
        "    add returns: 4",
        "    assistant: Four.",
        "    user: Right.",
    ]


def test_a_long_episode_keeps_both_ends_and_counts_the_rest(clock, capsys):
    completion = [{"role": "assistant", "content": f"{turn}{'x' * 1000}end"} for turn in range(40)]
    lines = said(capsys, {}, SAMPLE | {"completion": completion})[2:]
    assert len(lines) == 9 and "33 passages left out" in lines[4]
    assert lines[-1].startswith("    assistant: 39x") and lines[-1].endswith("xend") and "805 characters" in lines[-1]


def test_a_completion_stays_text_in_any_encoding(clock, monkeypatch):
    monkeypatch.setattr(sys, "stdout", log := io.TextIOWrapper(io.BytesIO(), encoding="ascii"))
    with Terminal().progress("grpo", 0, 1) as advance:
        advance(1, {}, SAMPLE | {"completion": "[red]é\x1b[2J\ngrpo: done"})
    assert log.buffer.getvalue().splitlines()[-1] == rb"    completion: [red]\xe9\x1b[2J\ngrpo: done"


def test_a_terminal_gets_a_bar_with_the_figures_under_it(clock, capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    shown = "\n".join(said(capsys, STEP | {"reward/[/b]": 1.0, "eval_reward": 0.4}))
    assert "━" in shown and "[/b] 1.000" in shown and "validation:  reward 0.400" in shown and " left" not in shown


def test_the_heartbeat_speaks_only_after_a_silence(clock, capsys):
    terminal = Terminal()
    with terminal.heartbeat("grpo"):
        clock.move_to(29)
        terminal.say("loaded")
        clock.move_to(58)
        clock.move_to(59)
        with terminal.progress("grpo", 3, 9):
            clock.move_to(89)
        clock.move_to(119)
    assert capsys.readouterr().out.splitlines() == [
        "loaded",
        "grpo: still working after 0:00:59",
        "grpo: still working after 0:01:29, at 3/9",
        "grpo: still working after 0:01:59",
    ]


def test_the_heartbeat_ends_with_an_error(clock):
    with pytest.raises(KeyError), Terminal().heartbeat("grpo"):
        raise KeyError
    assert "rlhf-heartbeat" not in [thread.name for thread in threading.enumerate()]
