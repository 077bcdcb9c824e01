"""Sharded training against replicated: memory and time, kills at random moments, and the estimate for larger models.

It uses the tests' tiny model, so run it from the checkout: python -m benchmarks.sharding memory|kills|table
"""

import argparse
import json
import os
import random
import re
import resource
import socket
import subprocess
import sys
import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

ROOT = Path(__file__).resolve().parents[1]
CARDS = (1, 2, 4, 8, 16, 64)
SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
MODELS = {  # the sizes above, the vocabulary, and whether the embeddings are tied
    "1.5B": (1536, 8960, 28, 12, 2, 151936, True),
    "8B": (4096, 14336, 32, 32, 8, 128256, False),
    "32B": (5120, 27648, 64, 40, 8, 152064, False),
}


def reward(completion_ids):
    return [sum(token % 2 for token in ids) / len(ids) for ids in completion_ids]


def start(arguments: list[str], processes: int = 2, **options) -> list[subprocess.Popen]:
    """Python processes with the environment that a launcher gives them, each on one thread."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "OMP_NUM_THREADS": 1, "CUDA_VISIBLE_DEVICES": ""}
    shared |= {"WORLD_SIZE": processes, "LOCAL_WORLD_SIZE": processes}
    ranks = (shared | {"RANK": rank, "LOCAL_RANK": rank} for rank in range(processes))
    environments = (os.environ | {name: str(value) for name, value in each.items()} for each in ranks)
    return [subprocess.Popen([sys.executable, *arguments], env=each, cwd=ROOT, **options) for each in environments]


def memory(folder: Path, options: argparse.Namespace) -> None:
    """Rows of about 250 tokens that share no prefix. The peak includes loading, a checkpoint and the export."""
    words, draw = (ROOT / "README.md").read_text().split(), random.Random(0)
    words = [word for word in words if word.isalpha()]
    rows = [
        {"prompt": " ".join(draw.choices(words, k=110)), "completion": " " + " ".join(draw.choices(words, k=110))}
        for _ in range(64)
    ]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    settings = {"model": options.model, "data": str(folder / "rows.jsonl"), "format": "raw", "held_out": 0}
    settings |= {"lora_rank": options.lora_rank, "steps": options.steps}
    sampling = {"reward": f"{__file__}:reward", "prompts_per_step": 4, "samples_per_prompt": 4, "max_new_tokens": 32}
    settings |= {"batch_size": 16} if options.command == "sft" else sampling
    figures = {}
    for sharding in options.sharding:
        out = folder / sharding
        job = json.dumps([options.command, settings | {"sharding": sharding, "out": str(out)}])
        workers = start(["-m", "benchmarks.sharding", "work", "--job", job], stdout=subprocess.PIPE, text=True)
        shown = "".join(worker.communicate()[0] for worker in workers)
        if any(worker.returncode for worker in workers):
            raise SystemExit(shown)
        peaks = [float(each) for each in re.findall(r"peak (\S+)", shown)]
        steps = [json.loads(line)["step_seconds"] for line in (out / "metrics.jsonl").read_text().splitlines()]
        figures[sharding] = max(peaks), median(steps)
        print(f"{sharding}: peaks {peaks} GB, steps {[round(each, 1) for each in steps]} s", flush=True)
        print(*re.findall(r"each process needs.*", shown), flush=True)
    if len(figures) == 2:
        peak, step = (ours / theirs for ours, theirs in zip(figures["fsdp"], figures["none"], strict=True))
        print(f"sharded over replicated: {peak:.3f} of the memory, {step:.2f} times the step time")


def work(folder: Path, options: argparse.Namespace) -> None:
    import rlhf

    command, settings = json.loads(options.job)
    getattr(rlhf, command)(**settings)
    print(f"peak {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9:.2f}")


def kills(folder: Path, options: argparse.Namespace) -> None:
    """One process of two is killed, and the other has to end by itself. Every other kill waits for a save."""
    from benchmarks.faults import steps_logged
    from tests import tiny

    steps, moments, in_a_save = 8 * options.kills + 10, random.Random(0), 0
    settings = {
        "model": tiny.save(folder / "model", stops=list(range(30))),
        "data": tiny.write_rows(folder / "prompts.jsonl", [{"prompt": f"Item {at}:"} for at in range(100)]),
        "reward": f"{__file__}:reward",
        **{"prompts_per_step": 3, "max_new_tokens": 8, "learning_rate": 0.003, "lora_rank": 0, "sharding": "fsdp"},
        **{"steps": steps, "save_every": 2, "kl_budget": 1.0, "eval_every": 10},
    }
    whole, killed = folder / "whole", folder / "killed"

    def run(out: Path) -> list[subprocess.Popen]:
        silent = dict.fromkeys(("stdout", "stderr"), subprocess.DEVNULL)
        return start(["-m", "rlhf", "grpo", *tiny.flags(settings | {"out": out})], **silent)

    assert not any(worker.wait() for worker in run(whole))
    for kill, step in enumerate(sorted(moments.sample(range(1, steps - 10, 4), options.kills))):
        workers, step = run(killed), max(step, steps_logged(killed) + 1)
        while steps_logged(killed) < step and workers[0].poll() is None:
            time.sleep(0.002)
        time.sleep(moments.uniform(0, 0.05))
        while kill % 2 and workers[0].poll() is None and not any(killed.glob("checkpoints/.*.partial")):
            time.sleep(0.001)
        in_a_save += any(killed.glob("checkpoints/.*.partial"))
        moments.choice(workers).kill()
        assert all(worker.wait(300) for worker in workers), "the run ended before it was killed"
    assert not any(worker.wait() for worker in run(killed))
    tiny.assert_identical(whole, killed)
    print(f"bit-identical after {options.kills} kills, {in_a_save} of them during a save")


def table(folder: Path, options: argparse.Namespace) -> None:
    """GB on each card for all weights in bf16, with activation checkpointing and micro-batches of 4,096 tokens."""
    import torch
    from transformers import AutoModelForCausalLM, LlamaConfig

    from rlhf.models import Lora
    from rlhf.models.footprint import Plan, Shape, estimate

    print("| Model | Job | 1, or not sharded |", *(f"{count} |" for count in CARDS[1:]))
    for name, (*sizes, vocabulary, tied) in MODELS.items():
        config = LlamaConfig(**dict(zip(SIZES, sizes, strict=True)), vocab_size=vocabulary, tie_word_embeddings=tied)
        with torch.device("meta"):
            shape = Shape.of(AutoModelForCausalLM.from_config(config), Lora(0))
        for job, more in {"SFT": {}, "GRPO": {"anchored": True, "cache_tokens": 32768}}.items():
            plans = (
                Plan(0, count * (count > 1), micro_batch_tokens=4096, checkpointing=True, **more) for count in CARDS
            )
            print(f"| {name} | {job} |", *(f"{estimate(shape, plan).peak / 1e9:.0f} |" for plan in plans))


def main() -> None:
    parts = {each.__name__: each for each in (memory, kills, table, work)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--command", choices=("sft", "grpo"), default="sft")
    parser.add_argument("--sharding", nargs="+", choices=("none", "fsdp"), default=["none", "fsdp"])
    parser.add_argument("--lora-rank", type=int, default=0)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--kills", type=int, default=10)
    parser.add_argument("--job", help=argparse.SUPPRESS)
    options = parser.parse_args()
    with TemporaryDirectory() as name:
        parts[options.part](Path(name), options)


if __name__ == "__main__":
    main()
