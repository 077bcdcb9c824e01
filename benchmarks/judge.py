"""A judge on our engine beside plain transformers: `python judge.py [fp32|bf16]`. Loading is not timed."""

import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
from inputs import read_rows
from transformers import AutoModelForCausalLM, AutoTokenizer

from rlhf.data import Prompt
from rlhf.models import Compute
from rlhf.rewards.completion import Completion
from rlhf.rewards.judges import read_rubric
from rlhf.rewards.judges.quoting import question
from rlhf.rewards.total import WeightedReward

DATA = Path(__file__).resolve().parents[1] / "data"
RUBRIC = str(DATA / "pleased.yaml")
Rows = list[dict[str, str]]
Scorer = Callable[[Rows], list[float]]


def ours(precision: str) -> Scorer:
    reward = WeightedReward.load([RUBRIC], Compute(precision=precision))
    return lambda rows: [
        score.total for score in reward([Completion(Prompt(row["prompt"]), row["completion"]) for row in rows])
    ]


def plain(precision: str, batch_size: int) -> Scorer:
    rubric = read_rubric(RUBRIC)
    tokenizer = AutoTokenizer.from_pretrained(rubric.model, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(rubric.model, dtype="bfloat16" if precision == "bf16" else "float32")
    grades = [tokenizer.encode(grade, add_special_tokens=False)[0] for grade in rubric.grades]

    @torch.inference_mode()
    def score(rows: Rows) -> list[float]:
        chats = [[{"role": "user", "content": question(rubric, row)}] for row in rows]
        inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
        logits = model(**inputs, use_cache=False, logits_to_keep=1).logits[:, -1, grades]
        return (logits.float().softmax(1) @ torch.tensor([*rubric.grades.values()])).tolist()

    return lambda rows: [each for at in range(0, len(rows), batch_size) for each in score(rows[at : at + batch_size])]


def main() -> None:
    precision, rows = (sys.argv[1:] or ["bf16"])[0], read_rows(str(DATA / "reviews.jsonl"))
    scorers = {"ours": ours(precision)} | {f"transformers, {size} a batch": plain(precision, size) for size in (1, 12)}
    first = None
    for name, score in scorers.items():
        score(rows[:2])
        start = time.perf_counter()
        scores = torch.tensor(score(rows))
        seconds = time.perf_counter() - start
        first = scores if first is None else first
        right = (scores[::2] > scores[1::2]).sum()  # each opening has its pleased ending first
        print(
            f"{name}: {seconds:.1f} s, {right} of {len(rows) // 2} pairs right, "
            f"scores within {(scores - first).abs().max():.4f} of ours"
        )


if __name__ == "__main__":
    main()
