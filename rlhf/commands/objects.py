"""Loaded models and LoRA configs that a program passes, turned into settings that a run can save."""

import json
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from rlhf.config.paths import MODELS
from rlhf.config.schema import STAGES
from rlhf.errors import UserError
from rlhf.runtime.storage import writing

Loaded = dict[Path, tuple[Any, Any]]
"""Each model and its tokenizer, by the folder that they are to be written to."""


def as_settings(given: Mapping[str, Any], folder: Path) -> tuple[dict[str, Any], Loaded]:
    """Names each loaded model by a place in `folder`, which depends on its weights."""
    values, loaded = dict(given), {}
    tokenizer = values.pop("tokenizer", None)

    def named(name: str, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [named(name, each) for each in value]
        if not hasattr(value, "save_pretrained"):
            return value
        from rlhf.models import in_memory

        pair = value, tokenizer if name in ("model", "reference") else None
        loaded[place := folder / f"model-{in_memory.digest(*pair)[:16]}"] = pair
        return str(place)

    values |= {name: named(name, value) for name, value in values.items() if name in MODELS}
    if tokenizer is not None and not any(tokenizer is each for _, each in loaded.values()):
        raise UserError("tokenizer goes with a loaded model: pass that too, or leave tokenizer out")
    if (config := values.pop("peft_config", None)) is not None:
        from rlhf.models import in_memory

        if twice := values.keys() & (lora := in_memory.settings_of(config)).keys():
            raise UserError(f"peft_config also sets {min(twice)}: leave one of the two out")
        values |= lora
    for stage in (name for name in STAGES if isinstance(values.get(name), dict)):
        values[stage], more = as_settings(values[stage], folder)
        loaded |= more
    return values, loaded


@contextmanager
def written(loaded: Loaded) -> Iterator[None]:
    """Writes the models that are not there yet. They stay for a resume, unless the job never began."""
    new = [place for place in loaded if not place.exists()]
    try:
        for place in new:
            _write(*loaded[place], place)
        yield
    finally:
        for place in new:
            if not any(place.name in path.read_text(encoding="utf-8") for path in _configs(place.parents[1])):
                shutil.rmtree(place, ignore_errors=True)
                with suppress(OSError):
                    place.parent.rmdir()


def _configs(out: Path) -> list[Path]:
    return [*out.glob("config*.yaml"), *out.glob("*/config*.yaml")]


def _write(model: Any, tokenizer: Any, place: Path) -> None:
    """Every process of a job does this, and the first to finish has its way."""
    from rlhf.models import in_memory
    from rlhf.runs.lineage import read_lineage

    with writing(place):
        place.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=place.parent, prefix=".") as scratch:
            in_memory.write(model, tokenizer, partial := Path(scratch, place.name))
            if model.name_or_path and not (partial / "adapter_config.json").exists():
                replace(read_lineage(model.name_or_path), base=None).write(partial)
            if (config := partial / "adapter_config.json").exists():  # it names a base inside by its whole path
                before, after = (json.dumps(str(each))[1:-1] for each in (partial, place))
                config.write_text(config.read_text(encoding="utf-8").replace(before, after), encoding="utf-8")
            try:
                partial.rename(place)
            except OSError:
                if not place.exists():
                    raise
