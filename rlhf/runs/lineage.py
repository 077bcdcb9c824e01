"""What is known of a model's training. The record lies in the model's folder, so it goes wherever the model does."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from transformers.utils import cached_file

from rlhf.config.fields import as_list
from rlhf.evaluation.reward_report import ONLY_CHANCE
from rlhf.models.loading import short_name
from rlhf.rewards.importing import names_code
from rlhf.runtime.storage import FORMAT, read_record, write_text

_FILE = "rlhf_lineage.json"


@dataclass(frozen=True)
class Lineage:
    """A model that this program never trained has the empty one."""

    seen: frozenset[int] = frozenset()  # hashes of the prompts that it or an ancestor was trained or chosen on
    unrecorded: tuple[str, ...] = ()  # those of these models whose training is known of, but not its prompts
    base: str | None = None  # an adapter's: the weights that it was trained on
    verdict: str | None = None  # a reward model's, from its report
    labelled_by: tuple[str, ...] = ()  # a reward model's: the rewards that ranked its pairs

    @property
    def is_known(self) -> bool:
        return bool(self.seen) and not self.unrecorded

    def child(self, seen: set[int]) -> "Lineage":
        return Lineage(self.seen | seen, self.unrecorded)

    def joined(self, other: "Lineage") -> "Lineage":
        return Lineage(self.seen | other.seen, tuple(dict.fromkeys(self.unrecorded + other.unrecorded)))

    def state_dict(self) -> dict[str, Any]:
        return {"seen": sorted(self.seen), "unrecorded": self.unrecorded}

    def write(self, folder: Path) -> None:
        record = {"format": FORMAT, **asdict(replace(self, seen=frozenset())), "seen": sorted(self.seen)}
        write_text(folder / _FILE, json.dumps(record))


def read_lineage(model: str) -> Lineage:
    """Of a folder, or of a Hub model that has been loaded."""
    ours = "rlhf_format" in _json(_find(model, "tokenizer_config.json"))
    if path := _find(model, _FILE, download=ours):
        return _read(path)
    if ours:
        return _of_format_1(model)
    base = _json(_find(model, "adapter_config.json")).get("base_model_name_or_path")
    below = read_lineage(base) if base and base != model else Lineage()
    return Lineage(below.seen, (*below.unrecorded, short_name(model))) if below.seen else below.child(set())


def of_checkpoint(state: Mapping[str, Any], run: Path) -> Lineage:
    """It counts all the prompts that its `run` set out to train on. Format 1 did not record them."""
    return Lineage(frozenset(state.get("seen", ())), tuple(state.get("unrecorded", [run.name])))


def lineages(rewards: Any) -> dict[str, Lineage]:
    """Of the models among some rewards."""
    models = [spec for spec in as_list(rewards) if not callable(spec) and not names_code(spec)]
    return {model: read_lineage(model) for model in models}


def _read(path: Path) -> Lineage:
    stored = read_record(path)
    seen, unrecorded, labelled_by = (stored[name] for name in ("seen", "unrecorded", "labelled_by"))
    return Lineage(frozenset(seen), tuple(unrecorded), stored["base"], stored["verdict"], tuple(labelled_by))


def _of_format_1(model: str) -> Lineage:
    """What there was lay in the run folder around the model, and a reward model's prompts were not recorded."""
    seen, verdict = frozenset(_json(_beside(model, "prompts_seen.json"))), None
    if "rlhf_calibration" in _json(_find(model, "config.json")):
        verdict = _json(_beside(model, "report.json")).get("verdict", ONLY_CHANCE)
    (base,) = _json(_beside(model, "run.json")).get("identity", {}).get("model", [None])
    return Lineage(seen, () if seen else (short_name(model),), base if Path(model).name == "adapter" else None, verdict)


def _find(model: str, name: str, *, download: bool = False) -> Path | None:
    with suppress(OSError, ValueError):
        return Path(found) if (found := cached_file(model, name, local_files_only=not download)) else None
    return None


def _beside(model: str, name: str) -> Path | None:
    path = Path(model).parent / name
    return path if Path(model).name in ("model", "adapter") and path.is_file() else None


def _json(path: Path | None) -> Any:
    with suppress(ValueError):  # loading the model reports a damaged file
        return json.loads(path.read_bytes()) if path else {}
    return {}


def history(model: str) -> list[dict[str, Any]]:
    """The metrics of the run around the model, without those of further steps that it has yet to finish."""
    log, finished = _beside(model, "metrics.jsonl"), _json(_beside(model, "run.json")).get("finished") or {}
    lines = log.read_text(encoding="utf-8").splitlines() if log else []
    return [json.loads(line) for line in lines[: finished.get("summary", {}).get("steps")]]


def labellers(source: str) -> tuple[str, ...]:
    """The rewards that ranked the pairs in a file, if `rlhf pairs` wrote it."""
    path = Path(source)
    ours = path.name == "pairs.jsonl" and (record := path.with_name("run.json")).is_file()
    return tuple(_json(record).get("identity", {}).get("reward", ())) if ours else ()
