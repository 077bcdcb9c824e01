"""Reward for time and drift: steer distilgpt2's film reviews toward a classifier's POSITIVE.

Reports the training seconds until the running mean of the training reward first reaches the target, and
each finished model's held-out reward and exact KL.
"""

from argparse import Namespace
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

from job import Job
from options import add_training_options, common_parser, save, sides
from process import isolated, run_ours, run_trl
from tuning import Tuning

TRAINING, HELD_OUT = "review_openings_train.jsonl", "review_openings_dev.jsonl"
TASK = Job("grpo", reward_label="POSITIVE", max_new_tokens=24, temperature=1.0)
TRL_GRPO = {
    "lora_rank": 0,
    "kl_coef": 0.1,
    "prompts_per_step": 4,
    "samples_per_prompt": 8,
    "update_epochs": 1,
}


def parse() -> Namespace:
    parser = common_parser(__doc__, "distilbert/distilgpt2")
    add = parser.add_argument
    add("--data", type=Path, required=True, metavar="DIR", help=f"holds {TRAINING} and {HELD_OUT}")
    add("--classifier", default="distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    add("--grpo", metavar="CONFIG", help="run `rlhf grpo` with this recipe")
    add("--ppo", metavar="CONFIG", help="run `rlhf ppo` with this recipe")
    add("--steps", type=int, help="our steps (default: the recipe's)")
    add("--trl-steps", type=int, default=90)
    add("--trl-learning-rates", type=float, nargs="+", default=[1e-5, 3e-5, 1e-4])
    add("--seeds", type=int, default=1, help="runs of each setting")
    add("--target", type=float, default=0.77)
    add("--window", type=int, default=5, help="steps in the running mean (default: %(default)s)")
    add("--stop-at-target", action="store_true", help="end each run there, and measure no model")
    add("--samples", type=int, default=1000, help="held-out samples, at least (default: %(default)s)")
    add("--measure", nargs="+", metavar="MODEL", help="train nothing; measure these finished models")
    add_training_options(parser)
    args = parser.parse_args()
    if args.only != "trl" and not (args.grpo or args.ppo or args.measure):
        parser.error("our side needs --grpo or --ppo")
    return args


def jobs(task: Job, args: Namespace) -> Iterator[tuple[str, Job]]:
    if "ours" in sides(args.only):
        for command in ("grpo", "ppo"):
            if config := getattr(args, command):
                yield f"ours-{command}", replace(task, command=command, config=config, steps=args.steps)
    if "trl" in sides(args.only):
        for rate in args.trl_learning_rates:
            yield f"trl-grpo-{rate:g}", replace(task, **TRL_GRPO, learning_rate=rate, steps=args.trl_steps)


def steps_to_target(steps: list[dict], args: Namespace) -> int | None:
    rewards = [step["reward"] for step in steps]
    ends = range(args.window, len(steps) + 1)
    return next((end for end in ends if fmean(rewards[end - args.window : end]) >= args.target), None)


def measure(model: str, task: Job, args: Namespace) -> dict:
    import drift

    return drift.measure(model, replace(task, precision="fp32"), args.data / HELD_OUT, args.samples)


def train(job: Job, args: Namespace) -> dict:
    until = (lambda job: steps_to_target(job.logged(), args) is not None) if args.stop_at_target else None
    # Updates this small would be lost to rounding in bf16 weights, so TRL keeps fp32 ones.
    tuning = replace(Tuning(micro_batch=0, autocast=True), **dict(args.trl))
    steps = (run_ours(job, until) if job.config else run_trl(job, tuning, until=until)).steps
    seconds, reached = [step["step_seconds"] for step in steps], steps_to_target(steps, args)
    result = {
        "steps": len(steps),
        "seconds": sum(seconds),
        "steps_to_target": reached,
        "seconds_to_target": reached and sum(seconds[:reached]),
        "training_rewards": [step["reward"] for step in steps],
    }
    return result if until else result | isolated(measure, str(Path(job.out, "model")), job, args)


def describe(r: dict, target: float) -> str:
    parts = []
    if "steps" in r:
        reached = r["steps_to_target"]
        parts.append(
            f"{target} after {r['seconds_to_target']:.0f} s, {reached} steps" if reached else f"never {target}"
        )
        parts.append(f"ran {r['seconds']:.0f} s, {r['steps']} steps")
    if "kl" in r:
        parts.append(f"held-out reward {r['reward']:.3f} ± {r['reward_margin']:.3f}")
        parts.append(f"KL {r['kl']:.2f} ± {r['kl_margin']:.2f} nats on {r['samples']} samples")
    return "; ".join(parts)


def main() -> None:
    args = parse()
    task = replace(TASK, model=args.model, reward=args.classifier, precision=args.precision)
    task = replace(task, data=str(args.data / TRAINING))
    results = {}

    def record(name: str, result: dict) -> None:
        results[name] = result
        print(f"{name}: {describe(result, args.target)}", flush=True)
        save(args.json, results)

    if args.measure:
        for model in args.measure:
            record(model, measure(model, task, args))
        return
    with TemporaryDirectory() as folder:
        for seed in range(args.seeds):
            for name, job in jobs(task, args):
                name = f"{name}-seed{seed}"
                record(name, train(replace(job, seed=seed, out=str(Path(folder, name))), args))


if __name__ == "__main__":
    main()
