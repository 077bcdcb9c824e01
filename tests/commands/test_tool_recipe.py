import json
import runpy
from pathlib import Path

import pytest
from transformers.utils import get_json_schema

DATA = Path(__file__).parents[2] / "data"
CODE = runpy.run_path(str(DATA / "multiplication.py"))


def test_the_tool_takes_only_whole_numbers():
    assert CODE["multiply"](12, 34) == 408
    with pytest.raises(TypeError, match="whole numbers"):
        CODE["multiply"]("12", 34)


def test_only_the_last_number_of_the_last_reply_counts():
    replies = {"It is 1,234.": 1, "2 times 617 is 1234": 1, "1234 or 1235": 0, "1234.5": 0, "11234": 0, "": 0}
    episodes = [[{"role": "tool", "content": "1234"}, {"role": "assistant", "content": text}] for text in replies]
    assert CODE["correct"](episodes, [1234] * len(replies)) == [*replies.values()]


def test_the_demonstrations_show_the_tool_as_rl_will():
    rows = map(json.loads, (DATA / "product_demonstrations.jsonl").read_text(encoding="utf-8").splitlines())
    assert all(row["tools"] == [get_json_schema(CODE["multiply"])] for row in rows)
