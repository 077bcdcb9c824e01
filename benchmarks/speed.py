"""Time each workload beside tuned TRL.

Each side runs in a process of its own, in alternating order, on the same files. A time is that of one step
where the model samples, and of one epoch elsewhere. Start-up, the first step and steps that compile do not count.
"""

import sys
from argparse import Namespace
from dataclasses import asdict, replace
from pathlib import Path
from statistics import fmean, median
from tempfile import TemporaryDirectory

from floor import Machine, count_weights, measure_machine, operations
from inputs import stage_data, stage_models
from job import Job
from options import add_overrides, add_training_options, common_parser, save, sides
from process import Run, isolated, run_ours, run_trl, trl_version
from tuning import tuned
from workloads import WORKLOADS

PHASES = ("sample", "score", "reference", "update")


def parse() -> Namespace:
    parser = common_parser(__doc__, "HuggingFaceTB/SmolLM2-135M-Instruct")
    add = parser.add_argument
    add("workloads", nargs="*", help=f"any of {', '.join(WORKLOADS)} (default: all)")
    add("--data", type=Path, required=True, metavar="DIR", help="the folder of the workloads' data files")
    add("--rounds", type=int, default=2, help="runs of each side (default: %(default)s)")
    add("--steps", type=int, default=2, help="timed steps in a run that samples (default: %(default)s)")
    add("--prompts", type=int, help="an epoch covers all rows of this many prompts (default: all)")
    add("--ppo-python", metavar="PATH", help="a Python with trl==1.12.0, the last release with PPO")
    add("--trl-python", metavar="PATH", default=sys.executable, help="a Python for TRL's other workloads")
    add("--random-weights", action="store_true", help="read only the config and tokenizer of --model")
    add_training_options(parser)
    add_overrides(parser, "--set", Job, "change the workload for both sides")
    args = parser.parse_intermixed_args()
    args.workloads = args.workloads or list(WORKLOADS)
    if min(args.rounds, args.steps) < 1:
        parser.error("--rounds and --steps must be at least 1")
    for name in args.workloads:
        if name not in WORKLOADS:
            parser.error(f"unknown workload {name}; choose from {', '.join(WORKLOADS)}")
        file, job = WORKLOADS[name]
        if not (args.data / file).is_file():
            parser.error(f"{name} needs {args.data / file}")
        if job.command == "ppo" and args.only != "ours" and not args.ppo_python:
            parser.error(f"{name} needs --ppo-python")
    return args


def warm_steps(run: Run) -> list[dict]:
    if steps := [step for step in run.steps[1:] if not step.get("compiled")]:
        return steps
    raise SystemExit("A run had only warm-up steps; raise --steps or --prompts.")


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
        "wall_seconds": median(run.wall_seconds for run in runs),
        "peak_gb": max(run.peak_gb for run in runs),
        "gpu_peak_gb": max(run.gpu_peak_gb for run in runs),
        "phases": {phase: fmean(step[f"{phase}_seconds"] for step in steps) for phase in phases},
    }


def compare(job: Job, ours: dict, trl: dict) -> dict:
    # Replies are random. If ours came out shorter, the gain shrinks in proportion; if longer, it stays.
    luck = min(1.0, ours["tokens"] / trl["tokens"]) if job.samples else 1.0
    raw = trl["seconds"] / ours["seconds"]
    return {"ratio": raw * luck, "raw_ratio": raw, "memory_ratio": ours["peak_gb"] / trl["peak_gb"]}


def benchmark(name: str, args: Namespace, machine: Machine, models: tuple[str, str], folder: Path) -> dict:
    file, job = WORKLOADS[name]
    job = replace(job, model=models[0], data=str(folder / f"{name}.jsonl"), precision=args.precision)
    if job.samples:
        job = replace(job, reward=models[1], steps=args.steps + 1)
    job = replace(job, **dict(args.set))
    tuning = replace(tuned(job, machine.device), **dict(args.trl))
    python = args.ppo_python if job.command == "ppo" else args.trl_python
    counts = isolated(stage_data, job, args.data / file, args.prompts)

    runs: dict[str, list[Run]] = {side: [] for side in sides(args.only)}
    for seed in range(args.rounds):
        for side in list(runs)[:: -1 if seed % 2 else 1]:
            one = replace(job, seed=seed, out=str(folder / f"{name}-{side}-{seed}"))
            runs[side].append(run_ours(one) if side == "ours" else run_trl(one, tuning, python))

    result = {side: summarise(job, runs[side]) for side in runs}
    reply_tokens = next(iter(result.values()))["tokens"] if job.samples else counts.reply
    floor = operations(job, isolated(count_weights, job.model), counts.prompt, reply_tokens) / machine.flops
    if "trl" in result:
        result["trl"]["version"] = trl_version(python)
    if not args.only:
        result |= compare(job, result["ours"], result["trl"])
    return result | {"floor_seconds": floor, "job": asdict(job), "trl_settings": asdict(tuning)}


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
            f"whole process {r['wall_seconds']:.0f} s for {r['steps']} steps"
            + (f"; version {r['version']}" if "version" in r else "")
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
        models = isolated(stage_models, args.model, Path(folder), args.random_weights)
        for name in args.workloads:
            results["workloads"][name] = benchmark(name, args, machine, models, Path(folder))
            show(name, results["workloads"][name], args.only)
            save(args.json, results)


if __name__ == "__main__":
    main()
