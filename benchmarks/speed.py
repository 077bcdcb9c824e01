"""Time each workload beside tuned TRL.

Each side runs in a process of its own, in alternating order, on the same files. A time is that of one step
where the model samples, and of one epoch elsewhere. Start-up, the first step and steps that compile do not count.
"""

import sys
import time
from argparse import Namespace
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from statistics import fmean, median
from tempfile import TemporaryDirectory

from floor import Machine, count_weights, floor_seconds, measure_machine
from inputs import stage_data, stage_reward_model
from job import Job
from options import add_overrides, add_training_options, common_parser, save, sides
from process import Run, isolated, run_ours, run_trl, trl_version
from shapes import SHAPES, stage_shape, with_many_stops
from tuning import candidates
from workloads import GPU_WORKLOADS, UNEVEN, WORKLOADS

EVERY = WORKLOADS | GPU_WORKLOADS
PHASES = ("sample", "score", "reference", "update")


def parse() -> Namespace:
    parser = common_parser(__doc__, "HuggingFaceTB/SmolLM2-135M-Instruct")
    add = parser.add_argument
    add("workloads", nargs="*", help=f"any of {', '.join(EVERY)} (default: those for a CPU)")
    add("--data", type=Path, required=True, metavar="DIR", help="the folder of the workloads' data files")
    add("--rounds", type=int, default=2, help="runs of each side (default: %(default)s)")
    add("--steps", type=int, default=2, help="timed steps in a run that samples (default: %(default)s)")
    add("--prompts", type=int, help="an epoch covers all rows of this many prompts (default: all)")
    add("--prompt-tokens", type=int, help="make the prompts this long")
    add("--ppo-python", metavar="PATH", help="a Python with trl==1.12.0, the last release with PPO")
    add("--trl-python", metavar="PATH", default=sys.executable, help="a Python for TRL's other workloads")
    add("--shapes", type=Path, metavar="DIR", help=f"where to keep the random model of --model {'|'.join(SHAPES)}")
    add("--most-seconds", type=float, default=120, help="on a GPU, of each run that samples (default: %(default)s)")
    add("--trl-setting", action="append", metavar="NAME", help="on a GPU, try only these of TRL's settings")
    add_training_options(parser)
    add_overrides(parser, "--set", Job, "change the workload for both sides")
    args = parser.parse_intermixed_args()
    args.workloads = args.workloads or list(WORKLOADS)
    if min(args.rounds, args.steps) < 1:
        parser.error("--rounds and --steps must be at least 1")
    for name in args.workloads:
        if name not in EVERY:
            parser.error(f"unknown workload {name}; choose from {', '.join(EVERY)}")
        file, job = EVERY[name]
        if not (args.data / file).is_file():
            parser.error(f"{name} needs {args.data / file}")
        if job.command == "ppo" and args.only != "ours" and not args.ppo_python:
            parser.error(f"{name} needs --ppo-python")
    return args


def warm_steps(run: Run) -> list[dict]:
    if steps := [step for step in run.steps[1:] if not step.get("compiled")]:
        return steps
    raise SystemExit("A run had only warm-up steps; raise --steps, --prompts or --most-seconds.")


def timed_seconds(job: Job, run: Run) -> float:
    seconds = [step["step_seconds"] for step in warm_steps(run)]
    if job.samples:
        return fmean(seconds)
    # The sides cut an epoch differently, so the warm-up steps' tokens are charged at the others' rate.
    return sum(seconds) * sum(step["tokens"] for step in run.steps) / sum(step["tokens"] for step in warm_steps(run))


def summarise(job: Job, runs: list[Run]) -> dict:
    steps = [step for run in runs for step in warm_steps(run)]
    if job.samples:
        tokens = fmean(step["length"] for step in steps) * job.rows_per_step
    else:
        tokens = fmean(sum(step["tokens"] for step in run.steps) for run in runs)
    rounds = [timed_seconds(job, run) for run in runs]
    phases = [phase for phase in PHASES if f"{phase}_seconds" in steps[0]]
    return {
        "seconds": median(rounds),
        "rounds": rounds,
        "tokens": tokens,
        "steps": len(runs[0].steps),
        "step_seconds": [[step["step_seconds"] for step in run.steps] for run in runs],
        "start_seconds": median(run.start_seconds for run in runs),
        "wall_seconds": median(run.wall_seconds for run in runs),
        "peak_gb": max(run.peak_gb for run in runs),
        "gpu_peak_gb": max(run.gpu_peak_gb for run in runs),
        "phases": {phase: fmean(step[f"{phase}_seconds"] for step in steps) for phase in phases},
    }


def compare(job: Job, ours: dict, trl: dict) -> dict:
    # Replies are random. If ours came out shorter, the gain shrinks in proportion; if longer, it stays.
    luck = min(1.0, ours["tokens"] / trl["tokens"]) if job.samples else 1.0
    raw = trl["seconds"] / ours["seconds"]
    memory = "gpu_peak_gb" if trl["gpu_peak_gb"] else "peak_gb"
    return {"ratio": raw * luck, "raw_ratio": raw, "memory_ratio": ours[memory] / trl[memory]}


def staged(name: str, args: Namespace, model: str, folder: Path) -> Job:
    job = replace(EVERY[name][1], model=model, data=str(folder / f"{name}.jsonl"), precision=args.precision)
    if name == UNEVEN:
        job = replace(job, model=with_many_stops(model, folder / "uneven"))
    if job.command in ("grpo", "ppo") and not job.reward:
        job = replace(job, reward=isolated(stage_reward_model, model, folder / f"{name}-reward"))
    if job.samples:
        job = replace(job, steps=args.steps + 1)
    return replace(job, **dict(args.set))


def enough(seconds: float) -> Callable[[Job], bool]:
    """Device time is dear, so there a run ends with its last step or its time, and saves nothing."""
    deadline = time.monotonic() + seconds
    return lambda job: len(job.logged()) >= job.steps or time.monotonic() > deadline


def benchmark(name: str, args: Namespace, machine: Machine, model: str, folder: Path) -> dict:
    job = staged(name, args, model, folder)
    counts = isolated(stage_data, job, args.data / EVERY[name][0], args.prompts, args.prompt_tokens)
    python = args.ppo_python if job.command == "ppo" else args.trl_python
    tunings = {
        setting: replace(tuning, **dict(args.trl))
        for setting, tuning in candidates(job, machine.device).items()
        if args.only != "ours" and setting in (args.trl_setting or [setting])
    }
    runs: dict[str, list[Run]] = {side: [] for side in [*["ours"] * (args.only != "trl"), *tunings]}
    for seed in range(args.rounds):
        for side in list(runs)[:: -1 if seed % 2 else 1]:
            one = replace(job, seed=seed, out=str(folder / f"{name}-{side}-{seed}"))
            until = enough(args.most_seconds) if machine.device == "cuda" and job.steps else None
            try:
                run = run_ours(one, until) if side == "ours" else run_trl(one, tunings[side], python, until)
                print(f"{name}, {side}: {timed_seconds(job, run):.2f} s", flush=True)
                runs[side].append(run)
            except SystemExit as failure:
                if side == "ours" or len(runs.keys() - {"ours"}) == 1:
                    raise
                print(f"TRL failed with the setting {side}, and goes on with the others:\n{str(failure)[-600:]}")
                del runs[side]

    tried = {side: summarise(job, runs[side]) for side in runs}
    result = {"ours": tried.pop("ours")} if "ours" in tried else {}
    if tried:
        best = min(tried, key=lambda side: tried[side]["seconds"])
        result["trl"] = tried[best] | {"version": trl_version(python), "setting": best, "tuning": asdict(tunings[best])}
        result["trl"]["tried"] = {side: each["seconds"] for side, each in tried.items()}
    reply_tokens = next(iter(result.values()))["tokens"] if job.samples else counts.reply
    floor = floor_seconds(job, machine, isolated(count_weights, job.model), counts.prompt, reply_tokens)
    if not args.only:
        result |= compare(job, result["ours"], result["trl"])
    return result | {"floor_seconds": floor, "job": asdict(job)}


def show(name: str, result: dict, only: str | None) -> None:
    samples = Job(**result["job"]).samples
    print(f"\n{name}, {'a step' if samples else 'an epoch'}: floor {result['floor_seconds']:.2f} s")
    for side in sides(only):
        r = result[side]
        print(
            f"  {side:4} {r['seconds']:8.2f} s ({min(r['rounds']):.2f} to {max(r['rounds']):.2f}), "
            f"{r['seconds'] / result['floor_seconds']:.1f}x the floor, {r['peak_gb']:.2f} GB, "
            + (f"{r['gpu_peak_gb']:.2f} GB on the GPU, " if r["gpu_peak_gb"] else "")
            + f"{r['tokens']:,.0f} {'reply tokens' if samples else 'tokens run'}; "
            f"first step done after {r['start_seconds']:.0f} s, "
            f"whole process {r['wall_seconds']:.0f} s for {r['steps']} steps"
            + (f"; version {r['version']}, setting {r['setting']}" if "version" in r else "")
        )
        if r["phases"]:
            print("       " + ", ".join(f"{phase} {seconds:.2f} s" for phase, seconds in r["phases"].items()))
    if not only:
        adjusted = f" ({result['raw_ratio']:.2f}x before allowing for our shorter replies)"
        note = adjusted if result["ratio"] != result["raw_ratio"] else ""
        print(f"  {result['ratio']:.2f}x TRL's speed{note}, {result['memory_ratio']:.2f}x its peak memory")
    sys.stdout.flush()


def main() -> None:
    args = parse()
    machine = isolated(measure_machine, args.precision)
    print(f"{args.model}, {args.precision}; {machine.description}; peak {machine.flops / 1e9:,.0f} GFLOP/s")
    results = {"model": args.model, "machine": asdict(machine), "command": sys.argv, "workloads": {}}
    with TemporaryDirectory() as folder:
        model = args.model
        if model in SHAPES:
            model = isolated(stage_shape, model, args.shapes or Path(folder), args.data)
        for name in args.workloads:
            results["workloads"][name] = benchmark(name, args, machine, model, Path(folder))
            show(name, results["workloads"][name], args.only)
            save(args.json, results)


if __name__ == "__main__":
    main()
