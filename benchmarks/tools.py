"""Time a GRPO step whose episodes call a tool, beside tuned TRL.

The model follows a chain of pages with one call a turn, and then answers. It learns that first, by a short SFT in the
chat template of Qwen 2.5, whose calls TRL can read. Each side then runs in a process of its own.
"""

import json
import random
import sys
from argparse import Namespace
from dataclasses import asdict, replace
from itertools import product
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

import lookup
from job import Job
from options import add_overrides, add_training_options, common_parser, save, sides
from process import HERE, isolated, run
from tuning import CPU
from workloads import FUNCTION, RL

TOOLS = {"plain": "read", "async": "read_async"}
SFT = Job("sft", epochs=1, learning_rate=1.5e-3, lora_rank=16, batch_size=2)


def parse() -> Namespace:
    parser = common_parser(__doc__, "HuggingFaceTB/SmolLM2-135M-Instruct")
    add = parser.add_argument
    add("--caller", type=Path, required=True, metavar="DIR", help="where to keep the model that has learned to call")
    add("--turns", type=int, nargs="+", default=[4], help="in an episode (default: 4)")
    add("--seconds", type=float, nargs="+", default=[0, 0.2], help="that a call takes (default: 0 0.2)")
    add("--tool", choices=TOOLS, nargs="+", default=list(TOOLS), help="the forms of the tool (default: both)")
    add("--steps", type=int, default=2, help="timed steps in a run (default: %(default)s)")
    add("--warm-up", type=int, default=1, help="steps before those (default: %(default)s)")
    add_training_options(parser)
    add_overrides(parser, "--set", Job, "change the workload for both sides")
    return parser.parse_args()


def question(page: int) -> list[dict]:
    return [{"role": "user", "content": f"Find the code. Start at page {page}."}]


def demonstration(calls: int) -> list[dict]:
    messages = question(page := lookup.page_number(calls))
    for _ in range(calls):
        call = {"type": "function", "function": {"name": "read", "arguments": {"page": page}}}
        messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
        messages.append({"role": "tool", "name": "read", "content": (text := lookup.text_of(page))})
        page = int(text.split()[-1].rstrip("."))
    return [*messages, {"role": "assistant", "content": text}]


def write_rows(path: Path, rows: list[dict]) -> str:
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows), encoding="utf-8")
    return str(path)


def teach(model: str, precision: str, out: Path, folder: Path) -> None:
    from transformers.utils import get_json_schema
    from trl.chat_template_utils import qwen2_5_chat_template

    random.seed(0)
    (template := folder / "template.jinja").write_text(qwen2_5_chat_template, encoding="utf-8")
    lengths = [1, 2, 3, 3] * 20 + [12, 20]
    rows = [{"messages": demonstration(calls), "tools": [get_json_schema(lookup.read)]} for calls in lengths]
    job = replace(SFT, model=model, data=write_rows(folder / "sft.jsonl", rows), out=str(out), precision=precision)
    run(job, [sys.executable, "-m", "rlhf", *job.arguments(), f"--chat-template={template}"])


def measure(side: str, job: Job, seconds: float, args: Namespace) -> dict:
    """Means over the timed steps. Counts are for an episode."""
    command, environment = [sys.executable, "-m", "rlhf", *job.arguments()], {lookup.SECONDS: str(seconds)}
    if side == "trl":
        tuning = replace(CPU[job.command, job.precision], **dict(args.trl))
        command = [sys.executable, HERE / "peer.py", json.dumps(asdict(job)), json.dumps(asdict(tuning))]
        environment |= tuning.environment()
    done = run(job, command, environment, until=lambda job: len(job.logged()) >= job.steps)
    if not (steps := [step for step in done.steps[args.warm_up :] if not step.get("compiled")]):
        raise SystemExit("TRL compiled in every step; raise --steps.")
    names = [name for name in steps[0] if name.endswith("_seconds") or name in ("length", "tool_calls")]
    return {name: fmean(step[name] for step in steps) for name in names} | {"peak_gb": done.peak_gb}


def main() -> None:
    args, results = parse(), []
    with TemporaryDirectory() as name:
        folder = Path(name)
        if not (args.caller / "model").exists():
            isolated(teach, args.model, args.precision, args.caller, folder)
        for turns, seconds, tool in product(args.turns, args.seconds, args.tool):
            rows = [{"prompt": question(100 * (turns - 1) + n)} for n in range(100)]
            job = replace(
                RL,
                model=str(args.caller / "model"),
                data=write_rows(folder / "prompts.jsonl", rows),
                reward=FUNCTION,
                tools=f"{lookup.__file__}:{TOOLS[tool]}",
                max_turns=turns,
                steps=args.warm_up + args.steps,
                precision=args.precision,
                **dict(args.set),
            )
            results.append(result := {"turns": turns, "seconds": seconds, "tool": tool})
            print(f"{turns} turns, {tool} tool, {seconds:g} s a call")
            for side in sides(args.only):
                result[side] = measure(side, replace(job, out=str(folder / f"{side}-{len(results)}")), seconds, args)
                print(f"  {side:4}", ", ".join(f"{key} {value:.2f}" for key, value in result[side].items()), flush=True)
            if not args.only:
                print(f"  {result['trl']['step_seconds'] / result['ours']['step_seconds']:.2f}x TRL's speed")
            save(args.json, results)


if __name__ == "__main__":
    main()
