"""Opens what earlier releases stored."""

import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rlhf.runtime.storage import digest

RENAMED_SETTINGS: dict[str, str] = {}
"""The present name of each setting that a stored job may know by another."""

EARLIER_BEHAVIOUR: dict[str, Any] = {}
"""For an added setting whose default changes results, the value that gives what jobs stored without it did."""

_REPORT, _POLICY = ("report.html", "report.json"), ("model", "adapter", "prompts_seen.json")
_LOGS = dict.fromkeys(("sft", "dpo", "reward"), ("metrics.jsonl",)) | {"rl": ("metrics.jsonl", "samples.jsonl")}
_RESULTS = dict.fromkeys(("sft", "dpo", "rl"), _POLICY) | {
    "reward": ("model", *_REPORT),
    "eval": _REPORT,
    "pairs": ("pairs.jsonl",),
    "score": ("scores.jsonl", *_REPORT),
    "run": ("model", "metrics.jsonl", "prompts_seen.json", *_REPORT),
}
_EXPORTED = (
    *("config.json", "generation_config.json", "adapter_config.json", "adapter_model.safetensors", "README.md"),
    *("model.safetensors", "model-*-of-*.safetensors", "model.safetensors.index.json"),
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "spiece.model", "sentencepiece.bpe.model"),
    *("special_tokens_map.json", "added_tokens.json", "vocab.json", "vocab.txt", "merges.txt"),
    *("chat_template.jinja", "additional_chat_templates/*.jinja", "configuration_*.py", "modeling_*.py"),
    "tokenization_*.py",
)
_CARD = re.compile(
    rb"---\nlibrary_name: .*\npipeline_tag: .*\ntags:\n- rlhf\n- .*\n(base_model: .*\n)?---\n"
    rb"\n# .*, trained with rlhf \(.*\)\n(\n## (Data|Results|Settings)\n\n```yaml\n[^`]*```\n){3}"
)


def checkpoint_state(stored: Mapping[str, Any], names: Sequence[str]) -> dict[str, Any]:
    """A checkpoint as the state_dict of this release. `names` are those of the trainable parameters."""
    state = {**stored, **stored.get("loop", {}), **stored.get("extra", {})}
    if state["format"] > 1:
        return state
    tensors = {key: state.pop(key) for key in list(state) if "." in key}
    return {"unconcluded": None} | state | named_tensors(tensors, names)


def named_tensors(tensors: Mapping[str, Any], names: Sequence[str]) -> dict[str, Any]:
    """A checkpoint's tensors of format 1, under their keys of format 2.

    Format 1 numbered the trainable parameters: the policy's and then the critic's, each in the order in which
    transformers and peft register them. `names` are in that order. LoRA then also covered a multimodal model's vision
    tower, which comes first and never had a gradient, and is left out.
    """
    tower = [str(number) for number in range(sum(key.endswith(".weight") for key in tensors) - len(names))]
    if any(tensors[f"{number}.exp_avg_sq"].any() for number in tower):
        tower = []
    name_of = {str(number): name for number, name in enumerate(names, len(tower))}
    renamed = {}
    for key, tensor in tensors.items():
        first, second = key.split(".")
        kind, number = ("chosen", second) if first == "extra/chosen" else (second, first)
        if number not in tower:
            renamed[f"{kind}/{name_of.get(number, number)}"] = tensor
    return renamed


def run_record(stored: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """A run.json of format 1, with the fields of format 2.

    Format 1 did not list its files. They are taken to be those that it would have written by then, under their names.
    """
    finished, command = stored["finished"], stored["identity"]["command"]
    names = ["config.yaml", *_LOGS.get(command, ())]
    if finished is not None or any(folder.glob("checkpoints/step-*")):
        names += _RESULTS[command]
        names += [f"{export}/{name}" for export in ("model", "adapter") for name in _EXPORTED if export in names]
    files = [file for name in names for file in sorted(folder.glob(name)) if file.is_file()]
    stamps = {file.relative_to(folder).as_posix(): [digest(file)] for file in files}
    if "model/README.md" in stamps and not _CARD.fullmatch((folder / "model/README.md").read_bytes()):
        stamps["model/README.md"] = ["edited"]
    chained, above = False, folder.parent / "run.json"
    if command == folder.name == "eval" and above.is_file():  # a chain copied its own report to the top
        reports = [each / "report.json" for each in (folder, folder.parent)]
        chained = all(map(Path.is_file, reports)) and digest(reports[0]) == digest(reports[1])
    return {**stored, "running": finished is None, "chained": chained, "files": stamps, "first_format": 1}


def chosen_check(checks: Sequence[Mapping[str, float]], budget: float | None) -> Mapping[str, float] | None:
    """The check of format 1 whose weights the checkpoint holds, unless they were scaled up beyond any trained."""
    if not checks:
        return None
    chosen = min(checks, key=lambda check: check["kl"])
    if within := [check for check in checks if budget is None or check["kl"] <= budget]:
        best = max(within, key=lambda check: check["score"])
        chosen = [c for c in within if c["score"] >= best["score"] - math.hypot(best["error"], c["error"])][-1]
    return chosen if chosen["shrink"] <= 1 else None
