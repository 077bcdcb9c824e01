"""Time and peak memory from a file of preference pairs to token ids, beside TRL's RewardTrainer.

The pairs are a given file's, repeated with a serial number in each text so that no two are alike.
Imports and loading the tokenizer are not timed. Peak memory is the whole process's.
"""

import resource
import time
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory

from inputs import pair_row, read_rows, write_rows
from options import common_parser, save, sides
from process import RSS_UNIT, isolated


def synthesise(source: Path, target: Path, size: int, model: str) -> None:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model)
    rows = enumerate(islice(cycle(read_rows(source)), size))
    texts = (
        [f"({serial}) {row[name]}" if name in row else "" for name in ("prompt", "chosen", "rejected")]
        for serial, row in rows
    )
    write_rows(target, (pair_row(tokenizer, *row) for row in texts))


def finish(start: float, pairs: int) -> dict:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * RSS_UNIT
    return {"seconds": time.perf_counter() - start, "peak_gb": peak / 1e9, "kept": pairs}


def ours(path: Path, model: str, max_length: int) -> dict:
    from transformers import AutoTokenizer

    from rlhf.data import Renderer, load

    tokenizer = AutoTokenizer.from_pretrained(model)
    start = time.perf_counter()
    encoded = Renderer(tokenizer).encode_comparisons(load(str(path)).comparisons(), max_length, purpose="reward")
    return finish(start, sum(len(item.comparison.pairs) for item in encoded.items))


def trl(path: Path, model: str, max_length: int, processes: int | None) -> dict:
    from datasets import Dataset, disable_progress_bars
    from peer import load_tokenizer
    from trl import RewardConfig, RewardTrainer

    disable_progress_bars()
    tokenizer = load_tokenizer(model)
    settings = RewardConfig(use_cpu=True, bf16=False, max_length=max_length, dataset_num_proc=processes)
    with TemporaryDirectory() as cache:  # a warm cache would skip the work
        start = time.perf_counter()
        dataset = Dataset.from_json(str(path), cache_dir=cache)
        # Calling the method alone keeps a model's weights out of the measurement.
        return finish(start, len(RewardTrainer._prepare_dataset(None, dataset, tokenizer, settings, "train")))


def main() -> None:
    parser = common_parser(__doc__, "HuggingFaceTB/SmolLM2-135M-Instruct")
    add = parser.add_argument
    add("--data", type=Path, required=True, metavar="FILE", help="JSONL of texts: prompt, chosen, rejected")
    add("--sizes", type=int, nargs="+", default=[20_000, 60_000, 200_000], help="numbers of pairs")
    add("--max-length", type=int, default=1024, help="tokens")
    add("--trl-processes", type=int, help="TRL's dataset_num_proc; its workers' memory is not counted")
    args = parser.parse_args()

    results = []
    with TemporaryDirectory() as folder:
        path = Path(folder, "pairs.jsonl")
        shared = (path, args.model, args.max_length)
        for size in args.sizes:
            isolated(synthesise, args.data, path, size, args.model)
            for side in sides(args.only):
                r = isolated(ours, *shared) if side == "ours" else isolated(trl, *shared, args.trl_processes)
                line = f"{r['seconds']:7.1f} s, {r['peak_gb']:.2f} GB, {r['kept']:,} kept"
                print(f"{size:>9,} pairs, {side:4} {line}", flush=True)
                results.append({"pairs": size, "side": side, **r})
                save(args.json, results)


if __name__ == "__main__":
    main()
