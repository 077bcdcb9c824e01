"""Kill runs at random moments and compare their ends with unbroken ones, and watch a long run's memory.

It uses the tests' tiny model, so run it from the checkout: python -m benchmarks.faults
"""

import os
import random
import subprocess
import sys
import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import psutil

import rlhf
from tests import tiny

KILLS, STEPS = 20, 200


def reward(completion_ids):
    return [sum(token % 2 for token in ids) / len(ids) for ids in completion_ids]


def steps_logged(out: Path) -> int:
    log = out / "metrics.jsonl"
    return log.read_text().count("\n") if log.exists() else 0


def kill_and_compare(command: str, settings: dict, folder: Path) -> None:
    """Every other kill waits for a checkpoint to be half written."""
    settings = settings | {"steps": STEPS, "save_every": 2, "kl_budget": 1.0, "eval_every": 10}
    whole, killed = folder / f"{command}-whole", folder / f"{command}-killed"

    def start(out: Path) -> subprocess.Popen:
        line = [sys.executable, "-m", "rlhf", command, *tiny.flags(settings | {"out": out})]
        return subprocess.Popen(line, stdout=subprocess.DEVNULL, env=os.environ | {"OMP_NUM_THREADS": "1"})

    assert start(whole).wait() == 0
    moments, in_a_save = random.Random(command), 0
    for kill, step in enumerate(sorted(moments.sample(range(1, STEPS - 20, 4), KILLS))):
        process, step = start(killed), max(step, steps_logged(killed) + 1)
        while steps_logged(killed) < step and process.poll() is None:
            time.sleep(0.002)
        time.sleep(moments.uniform(0, 0.03))
        while kill % 2 and process.poll() is None and not any(killed.glob("checkpoints/.*.partial")):
            pass
        process.kill()
        assert process.wait() < 0, "the run ended before it was killed"
        in_a_save += any(killed.glob("checkpoints/.*"))
    assert start(killed).wait() == 0
    tiny.assert_identical(whole, killed)
    print(f"{command}: bit-identical after {KILLS} kills, {in_a_save} of them during a save", flush=True)


def watch(settings: dict, folder: Path) -> None:
    readings = []

    def read(metrics: dict) -> None:
        readings.append((psutil.Process().memory_info().rss / 1e6, metrics["step_seconds"] * 1e3))

    # A tiny learning rate keeps the replies' lengths, and so the work of a step, the same throughout.
    rlhf.ppo(**settings | {"learning_rate": 1e-6}, steps=500, out=folder / "long", callbacks=[read])
    for start in range(0, 500, 100):
        megabytes, milliseconds = map(median, zip(*readings[start : start + 100], strict=True))
        print(f"steps {start + 1}-{start + 100}: {megabytes:.0f} MB, {milliseconds:.1f} ms a step")


def main() -> None:
    with TemporaryDirectory() as name:
        folder = Path(name)
        settings = {
            "model": tiny.save(folder / "model", stops=list(range(30))),
            "data": tiny.write_rows(folder / "prompts.jsonl", [{"prompt": f"Item {at}:"} for at in range(100)]),
            "reward": f"{__file__}:reward",
            "prompts_per_step": 3,
            "max_new_tokens": 8,
            "learning_rate": 0.003,
        }
        for command in ("ppo", "grpo"):
            kill_and_compare(command, settings, folder)
        watch(settings, folder)


if __name__ == "__main__":
    main()
