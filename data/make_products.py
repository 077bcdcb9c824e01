"""Writes products.jsonl and product_demonstrations.jsonl."""

import json
import random
from itertools import combinations
from pathlib import Path

from multiplication import multiply
from transformers.utils import get_json_schema

QUESTIONS = (
    "What is {} times {}?",
    "Multiply {} by {}.",
    "Find the product of {} and {}.",
    "A crate holds {} nails. How many are in {} crates?",
    "A hall has {} rows of {} seats. How many seats is that?",
)
ROWS_FOR_A_CALL = 4


def question(a: int, b: int, draw: random.Random) -> list[dict]:
    return [{"role": "user", "content": draw.choice(QUESTIONS).format(a, b)}]


def demonstration(a: int, b: int, draw: random.Random, *, calls: bool) -> dict:
    messages = question(a, b, draw)
    if calls:
        call = {"type": "function", "function": {"name": "multiply", "arguments": {"a": a, "b": b}}}
        messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
        messages.append({"role": "tool", "name": "multiply", "content": str(a * b)})
    messages.append({"role": "assistant", "content": f"The answer is {a * b}."})
    return {"messages": messages, "tools": [get_json_schema(multiply)]}


def write(name: str, rows: list[dict]) -> None:
    Path(__file__).with_name(name).write_text("".join(f"{json.dumps(row)}\n" for row in rows), encoding="utf-8")


if __name__ == "__main__":
    draw = random.Random(0)
    small, large = (
        [draw.sample(pair, 2) for pair in draw.sample(list(combinations(numbers, 2)), count)]
        for numbers, count in ((range(2, 100), 128), (range(100, 1000), 600))
    )
    rows = [demonstration(a, b, draw, calls=n % ROWS_FOR_A_CALL == 0) for n, (a, b) in enumerate(small)]
    write("product_demonstrations.jsonl", rows)
    write("products.jsonl", [{"prompt": question(a, b, draw), "product": a * b} for a, b in large])
