import json
import math

import pytest
from rich.console import Console

from rlhf.evaluation import summarise


def record(reward, tokens=4, stopped=True, **more):
    return {"prompt": "p", "completion": "c", "reward": reward, "tokens": tokens, "stopped": stopped, **more}


def shown(summary):
    console = Console(width=120, color_system=None)
    with console.capture() as capture:
        console.print(summary)
    return " ".join(capture.get().split())


def test_the_figures_are_those_worked_by_hand():
    parts = {"reward/[b]format": 1.0}
    groups = [
        [record(0.0, 2, **parts), record(4.0, 10, False, **parts)],
        [record(1.0, **parts), record(1.0, **parts)],
        [record(4.0, **parts), record(math.nan, **parts)],  # a lone score has nothing to be compared with
        [record(None), record(math.inf)],
    ]
    summary = summarise(groups)
    figures = json.loads(json.dumps(summary.to_json(), allow_nan=False))
    assert figures["reward"] == pytest.approx(
        {"mean": 2, "deviation": math.sqrt(14 / 5), "min": 0, "max": 4, "missing": 3, "varied_groups": 1}
    )
    assert (figures["unscored"], figures["groups_with_signal"], figures["cut_off"]) == (3, 1, 1 / 8)
    assert figures["length"]["mean"] == 4.5
    text = shown(summary)
    assert "reward 2.000 1.673 0.000 4.000 3 reward/[b]format 1.000 0.000 1.000 1.000 2" in text
    assert "1 of 4 groups would give a signal" in text and "reward/[b]format is 1 for every completion" in text


def test_with_no_reward_only_lengths_are_shown():
    summary = summarise([[record(math.nan), record(math.nan)]])
    assert summary.to_json()["reward"] is summary.to_json()["groups_with_signal"] is None
    assert "length, tokens 4.0" in shown(summary)
    assert not any(word in shown(summary) for word in ("signal", "unscored", "nan"))


def test_one_completion_a_prompt_is_not_called_a_lack_of_signal():
    summary = summarise([[record(0.0)], [record(1.0)]])
    assert summary.groups_with_signal is None and "0 of 2" not in shown(summary)


def test_turns_are_counted_but_not_a_column_of_that_name():
    assert not summarise([[record(1.0, turns=3)]]).counts
    episode = record(1.0, completion=[{"role": "assistant", "content": "c"}], turns=3, tool_errors=1)
    assert "turns 3.00" in shown(summarise([[episode]]))
