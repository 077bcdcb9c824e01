"""What makes a job the same job, so that its folder may be resumed or its results kept."""

import hashlib
from pathlib import Path
from typing import Any

from rlhf import data
from rlhf.config.schema import Job
from rlhf.config.validation import plain
from rlhf.rewards.function import names_function, source_file

# A job may be continued with other values of these.
_FREE = {
    *("out", "steps", "epochs", "save_every", "keep_checkpoints", "trackers", "trust_remote_code"),
    *("micro_batch_tokens", "kv_cache_tokens", "activation_checkpointing", "precision", "speedups"),
}
_SAMPLES, _SAMPLE_BYTES = 256, 2**14


def identity(settings: Job, rows: data.Data, *, with_code: bool) -> dict[str, Any]:
    """Data and models count by their contents, so they may move but not change."""
    values = {name: value for name, value in plain(settings).items() if name not in _FREE}
    for name in ("model", "reference", "reward", "judge"):
        if value := values.get(name):
            values[name] = [_fingerprint(spec, with_code) for spec in (value if isinstance(value, list) else [value])]
    for name in ("data", "sft_data", "text"):
        if values.get(name):
            read = rows if name == "data" else data.load(values[name])
            values[name] = f"{read.rows} rows, contents {read.fingerprint}"
    return values


def _fingerprint(name: str, with_code: bool) -> str:
    """Tells a changed model folder or reward file from an unchanged one. A Hub name stands for itself."""
    if with_code and names_function(name) and (source := source_file(name)):
        return f"{name.rpartition(':')[2]} in code {hashlib.sha256(source.read_bytes()).hexdigest()[:16]}"
    if not Path(name).is_dir():
        return name
    digest = hashlib.sha256()
    for weights in sorted([*Path(name).glob("*.safetensors"), *Path(name).glob("*model*.bin")]):
        size = weights.stat().st_size  # samples spread over the file catch any training
        with weights.open("rb") as handle:
            for offset in range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
                handle.seek(offset)
                digest.update(handle.read(_SAMPLE_BYTES))
    return f"weights {digest.hexdigest()[:16]}"
