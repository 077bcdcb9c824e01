"""Held-out accuracy of `rlhf reward` beside TRL's RewardTrainer.

Both get the same backbone, split, learning rate, batch and epochs, and train all weights.
"""

import json
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

from inputs import pair_row, write_rows
from job import Job
from options import add_training_options, common_parser, save, sides
from process import isolated, run_ours
from tuning import Tuning


def trl_accuracy(job: Job, tuning: Tuning) -> tuple[float, int]:
    import peer
    from datasets import Dataset

    import rlhf.data

    tokenizer = peer.load_tokenizer(job.model)
    training, held_out = (
        [
            pair_row(tokenizer, item.prompt.content, item.answers[pair.chosen], item.answers[pair.rejected])
            for item in part
            for pair in item.pairs
        ]
        for part in rlhf.data.split(rlhf.data.load(job.data).comparisons(), job.held_out)
    )
    Path(job.out).mkdir()
    job = replace(job, data=str(Path(job.out, "training.jsonl")))
    write_rows(job.data, training)
    trainer = peer.train(job, tuning)

    # The trainer averages accuracy over batches, which is exact only when they are equally full.
    trainer.args.per_device_eval_batch_size = 1
    fitting = trainer._prepare_dataset(Dataset.from_list(held_out), tokenizer, trainer.args, "held-out")
    trainer.evaluate(fitting)
    return trainer.state.log_history[-1]["eval_accuracy"], len(fitting)


def our_accuracy(job: Job) -> tuple[float, int]:
    run_ours(job)
    report = json.loads(Path(job.out, "report.json").read_text(encoding="utf-8"))
    return report["accuracy"]["value"], report["pairs"]


def main() -> None:
    parser = common_parser(__doc__, "sentence-transformers/all-MiniLM-L6-v2")
    add = parser.add_argument
    add("--data", required=True, metavar="FILE", help="preference pairs")
    add("--held-out", type=float, default=0.2, help="share of the prompts (default: %(default)s)")
    add("--learning-rate", type=float, default=5e-5)
    add("--batch-size", type=int, default=8, help="pairs a step")
    add("--epochs", type=int, default=1)
    add("--max-length", type=int, default=512, help="tokens")
    add("--seeds", type=int, default=3, help="runs of each side")
    add_training_options(parser)
    args = parser.parse_args()
    shared = ("model", "data", "held_out", "learning_rate", "batch_size", "epochs", "max_length", "precision")
    job = Job("reward", lora_rank=0, **{name: getattr(args, name) for name in shared})
    # Not the speed settings: batches grouped by length, and updates rounded to bf16, could cost accuracy.
    tuning = replace(Tuning(micro_batch=2, autocast=True), **dict(args.trl))

    results: dict[str, list[float]] = {side: [] for side in sides(args.only)}
    with TemporaryDirectory() as folder:
        for seed in range(args.seeds):
            for side in results:
                one = replace(job, seed=seed, out=str(Path(folder, f"{side}-{seed}")))
                accuracy, pairs = our_accuracy(one) if side == "ours" else isolated(trl_accuracy, one, tuning)
                results[side].append(accuracy)
                print(f"{side:4} seed {seed}: {accuracy:.1%} of {pairs} held-out pairs", flush=True)
                save(args.json, results)
    print("mean: " + ", ".join(f"{side} {fmean(values):.1%}" for side, values in results.items()))


if __name__ == "__main__":
    main()
