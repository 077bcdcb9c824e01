"""On a machine with CUDA and no network: the CUDA tests, then the GPU workloads beside TRL, within a time limit.

It goes on past a failure. Cases run in order of importance, and the last line names those that time did not reach.
"""

import json
import os
import subprocess
import sys
import time
from argparse import ArgumentParser, Namespace
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
from workloads import GPU_WORKLOADS, UNEVEN

ROOT = Path(__file__).resolve().parents[1]
TESTS = ["tests/kernels", "tests/models", "tests/generation", "tests/train/test_update.py", "tests/checks"]
CASES = [
    *("tests", "grpo-gpu:1.5B", "grpo-gpu:135M", "floor:7B", "start-up:1.5B"),
    *(f"{name}:{shape}" for name in list(GPU_WORKLOADS)[1:] for shape in ("1.5B", "135M")),
    "grpo-gpu:0.6B",
]
_LEAST_SECONDS = 45  # that a case needs
_TESTS_SHARE = 0.4  # of the time limit


def parse() -> Namespace:
    parser = ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("cases", nargs="*", default=CASES, help="tests, WORKLOAD:SHAPE, floor:SHAPE or start-up:SHAPE (default: all)")
    add("--data", type=Path, required=True, metavar="DIR", help="the folder of the workloads' data files")
    add("--out", type=Path, required=True, metavar="DIR", help="for log.txt and results.json")
    add("--ppo-python", metavar="PATH", help="a Python with trl==1.12.0; without it, PPO runs with no peer")
    add("--minutes", type=float, default=8, help="the time limit (default: %(default)s)")
    add("--rehearse", action="store_true", help="go on without CUDA, with a tiny model and small batches")
    return parser.parse_intermixed_args()


def within(seconds: float, command: list, log: Path, **environment: str) -> bool:
    """Runs `command`, and ends it with all its children if it takes longer. Returns whether it succeeded."""
    start, environment = log.stat().st_size, os.environ | {"HF_HUB_OFFLINE": "1"} | environment
    with log.open("ab") as file:
        child = psutil.Popen([sys.executable, *map(str, command)], stdout=file, stderr=file, cwd=ROOT, env=environment)
    try:
        status = child.wait(seconds)
    except psutil.TimeoutExpired:
        status = "out of time"
        for process in [*child.children(recursive=True), child]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
    print(log.read_bytes()[start:].decode(errors="replace")[-1500:], f"[{status}]" if status else "", flush=True)
    return not status


def speed(case: str, args: Namespace, scratch: Path, fastest: dict[str, str]) -> list:
    """The arguments of speed.py for a case. TRL's fastest setting is found once for each shape."""
    name, shape = case.split(":")
    alone = name in ("floor", "start-up") or (name == "ppo-gpu" and not args.ppo_python)
    line = [ROOT / "benchmarks" / "speed.py", name if name in GPU_WORKLOADS else "grpo-gpu", "--model"]
    line += ["tiny" if args.rehearse else shape]
    line += ["--data", args.data.resolve(), "--shapes", scratch, "--json", scratch / "case.json", "--prompts", 64]
    line += ["--precision", "bf16", "--rounds", 1, *(["--only", "ours"] if alone else [])]
    if name.startswith("grpo") and name != UNEVEN and shape in fastest:
        line += ["--trl-setting", fastest[shape]]
    if args.ppo_python:
        line += ["--ppo-python", args.ppo_python]
    if args.rehearse:
        small = ["prompts_per_step=2", "max_new_tokens=16"] if name != "reward-gpu" else []
        line += ["--trl=compile=false", *(f"--set={each}" for each in small)]
    return line


def main() -> int:
    args, started = parse(), time.monotonic()
    has_cuda = subprocess.run([sys.executable, "-c", "import torch; exit(not torch.cuda.is_available())"])
    if has_cuda.returncode and not args.rehearse:
        raise SystemExit("There is no CUDA device.")
    args.out.mkdir(parents=True, exist_ok=True)
    (log := args.out.resolve() / "log.txt").touch()
    pending, failed, results, fastest = list(args.cases), [], {}, {}

    def left() -> float:
        return 60 * args.minutes - (time.monotonic() - started)

    with TemporaryDirectory() as folder:
        scratch = Path(folder)
        while pending and left() > _LEAST_SECONDS:
            print(f"== {(case := pending.pop(0))}, {left():.0f} s left", flush=True)
            if case == "tests":
                command = ["-m", "pytest", "-v", "--tb=short", *TESTS]
                failed += [] if within(min(left(), _TESTS_SHARE * 60 * args.minutes), command, log) else [case]
                continue
            # Earlier cases have warmed the compiler's cache for the first of these.
            variants = {case: {}} | ({f"{case} uncompiled": {"TORCHDYNAMO_DISABLE": "1"}} if "start-up" in case else {})
            for name, environment in variants.items():
                if not within(left(), speed(case, args, scratch, fastest), log, **environment):
                    failed.append(name)
                    continue
                (results[name],) = json.loads((scratch / "case.json").read_text())["workloads"].values()
                (args.out / "results.json").write_text(json.dumps(results, indent=1))
                if case.startswith("grpo-gpu:"):
                    fastest[case.split(":")[1]] = results[name]["trl"]["setting"]
    print(f"Failed: {' '.join(failed) or 'none'}. Not reached: {' '.join(pending) or 'none'}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
