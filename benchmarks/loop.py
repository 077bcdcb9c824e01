"""Time the commands of the daily loop as whole processes, and `rlhf sample` beside a script around `generate`."""

import sys
from argparse import ArgumentParser, Namespace
from itertools import groupby
from pathlib import Path
from tempfile import TemporaryDirectory

from inputs import prompt_ids, read_rows, write_rows
from job import Job
from process import run
from workloads import FUNCTION

SAMPLES = 4


def parse() -> Namespace:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["sample", "generate", "run"], help="run: a branch, its export and a report")
    parser.add_argument("--data", type=Path, required=True, help="a file with a prompt column")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompts", type=int, default=32)
    parser.add_argument("--max-new-tokens", type=int, default=256)
    parser.add_argument("--batch", type=int, default=32, help="the rows of a call of generate")
    parser.add_argument("--lora-rank", type=int, default=16)
    parser.add_argument("--into", type=Path, help="be the script around generate, and write here")
    return parser.parse_args()


def generate(args: Namespace) -> None:
    """Prompts are sorted by length, so that a batch has little padding."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(args.model, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16, device_map="auto")
    prompts = sorted([prompt_ids(tokenizer, row["prompt"]) for row in read_rows(args.data)] * SAMPLES, key=len)
    sampling = {"do_sample": True, "top_k": 0, "top_p": 1.0, "temperature": 1.0, "max_new_tokens": args.max_new_tokens}
    records = []
    for start in range(0, len(prompts), args.batch):
        batch = tokenizer.pad({"input_ids": prompts[start : start + args.batch]}, return_tensors="pt").to(model.device)
        with torch.inference_mode():
            rows = model.generate(**batch, **sampling)[:, batch["input_ids"].shape[1] :]
        running = rows != tokenizer.eos_token_id
        for row, tokens in zip(rows, (running.sum(1) + ~running.all(1)).tolist(), strict=True):
            records.append({"completion": tokenizer.decode(row, skip_special_tokens=True), "tokens": tokens})
    write_rows(args.into, records)


def timed(title: str, folder: Path, *line: object) -> None:
    done = run(Job(title, out=str(folder / f"log-{title}")), [sys.executable, *map(str, line)])
    print(f"{title:16}{done.wall_seconds:6.1f} s, {done.peak_gb:.2f} GB")


def main() -> None:
    args = parse()
    if args.into:
        return generate(args)
    with TemporaryDirectory() as name:
        folder = Path(name)
        prompts = [prompt for prompt, _ in groupby(row["prompt"] for row in read_rows(args.data))][: args.prompts]
        turns = ([{"role": "user", "content": each}] if isinstance(each, str) else each for each in prompts)
        write_rows(data := folder / "prompts.jsonl", [{"prompt": each} for each in turns])
        shared = ["--model", args.model, "--data", data, "--max-new-tokens", args.max_new_tokens]
        first, written = folder / "first", folder / "completions.jsonl"
        if args.what == "sample":
            timed("sample", folder, "-m", "rlhf", "sample", *shared, "--samples-per-prompt", SAMPLES, "--out", folder)
        elif args.what == "generate":
            timed("generate", folder, __file__, "generate", *shared, "--batch", args.batch, "--into", written)
        else:
            step = ["--steps", 1, "--prompts-per-step", 1, "--held-out", 0, "--lora-rank", args.lora_rank]
            timed("grpo", folder, "-m", "rlhf", "grpo", *shared, "--reward", FUNCTION, *step, "--out", first)
            timed("branch", folder, "-m", "rlhf", "grpo", "--from", first, "--steps", 2, "--out", folder / "branch")
            timed("export", folder, "-m", "rlhf", "export", first)
            timed("report", folder, "-m", "rlhf", "report", first, folder / "branch", "--out", folder / "runs.html")
        if written.exists():
            print(f"{sum(row['tokens'] for row in read_rows(written))} tokens")


if __name__ == "__main__":
    main()
