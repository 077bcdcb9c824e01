"""Time whole jobs as users start them: by command, by script under `accelerate launch`, and from Python.

A small job is mostly start-up, checkpoint and export, so it runs through every interface. A large one has ten
times the rows, and runs by command.
"""

import sys
from argparse import ArgumentParser, Namespace
from itertools import groupby, islice
from pathlib import Path
from tempfile import TemporaryDirectory

from inputs import read_rows, stage_reward_model, write_rows
from job import Job
from options import save
from process import HERE, isolated, run

SMALL, LARGE = 4, 40  # prompts
SOURCES = {
    "inspect": "qa_pairs.jsonl",
    "sft": "demonstrations.jsonl",
    "reward": "instruction_pairs.jsonl",
    "dpo": "instruction_pairs.jsonl",
    "score": "qa_pairs.jsonl",
    "pairs": "math_prompts.jsonl",
    "grpo": "math_prompts.jsonl",
    "eval": "math_prompts.jsonl",
}


def parse() -> Namespace:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("commands", nargs="*", help=f"any of {', '.join(SOURCES)} (default: all)")
    parser.add_argument("--data", type=Path, required=True, metavar="DIR", help="the folder of the data files")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    return parser.parse_args()


def settings(command: str, model: str, reward: str, data: Path, out: Path, prompts: int) -> dict:
    chosen = {"data": str(data)} | ({} if command == "score" else {"model": model})
    chosen |= {} if command == "inspect" else {"out": str(out)}
    chosen |= {"reward": reward} if command in ("score", "pairs", "grpo", "eval") else {}
    chosen |= {"held_out": 0} if command in ("sft", "reward", "dpo", "grpo") else {}
    extras = {"grpo": {"steps": 1, "prompts_per_step": prompts}, "eval": {"reference": model}}
    return chosen | extras.get(command, {})


def command_line(interface: str, command: str, chosen: dict) -> list:
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in chosen.items()]
    if interface == "python":
        return [sys.executable, "-c", f"import rlhf; rlhf.{command.replace('eval', 'evaluate')}(**{chosen!r})"]
    if interface == "script":
        return [sys.executable, "-m", "accelerate.commands.launch", script(command), *flags]
    return [sys.executable, "-m", "rlhf", command, *flags]


def script(command: str) -> Path:
    return HERE.parent / "scripts" / f"{command}.py"


def first_rows(source: Path, prompts: int) -> list[dict]:
    groups = groupby(read_rows(source), key=lambda row: row.get("prompt", row))
    return [row for _, rows in islice(groups, prompts) for row in rows]


def main() -> None:
    args, results = parse(), {}
    with TemporaryDirectory() as name:
        folder = Path(name)
        model, reward = args.model, isolated(stage_reward_model, args.model, folder / "reward")
        for command in args.commands or SOURCES:
            interfaces = ["command", *["script"] * script(command).exists(), "python"]
            for interface, prompts in [*((each, SMALL) for each in interfaces), ("command", LARGE)]:
                title, data = f"{command}-{interface}-{prompts}", folder / "rows.jsonl"
                write_rows(data, first_rows(args.data / SOURCES[command], prompts))
                chosen = settings(command, model, reward, data, folder / title, prompts)
                done = run(Job(command, out=str(folder / title)), command_line(interface, command, chosen))
                in_steps = sum(step["step_seconds"] for step in done.steps)
                results[title] = {"seconds": done.wall_seconds, "step_seconds": in_steps, "peak_gb": done.peak_gb}
                print(f"{title:22}{done.wall_seconds:6.1f} s, {in_steps:5.1f} in steps, {done.peak_gb:.2f} GB")
                save(args.json, results)


if __name__ == "__main__":
    main()
