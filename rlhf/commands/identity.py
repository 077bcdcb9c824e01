"""What makes a job the same job, so that its folder may be resumed or its results kept."""

import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from rlhf import data
from rlhf.commands.lineage import read_lineage
from rlhf.config.paths import locations
from rlhf.config.schema import Job, Training
from rlhf.config.validation import plain
from rlhf.errors import UserError
from rlhf.models.loading import adapter_base
from rlhf.rewards.fingerprint import fingerprint
from rlhf.rewards.importing import names_function, source_file
from rlhf.runtime import migrations
from rlhf.runtime.folder import Identity, Record
from rlhf.runtime.storage import digest

# A job may be continued with other values of these.
_FREE = {
    *("out", "steps", "epochs", "save_every", "save_minutes", "keep_checkpoints", "trackers", "trust_remote_code"),
    *("micro_batch_tokens", "kv_cache_tokens", "activation_checkpointing", "precision", "speedups", "reward_timeout"),
}
_MODELS = ("model", "reference", "reward", "judge")
_MODEL_FILES = ("config.json", "adapter_config.json", "*token*", "*vocab*", "merges.txt", "*.model", "*.py")
_TEMPLATES = ("*.jinja", "chat_template.json", "additional_chat_templates/*.jinja")
CODE = ("reward code", "judge code")


def identity(
    command: str, settings: Job, rows: data.Data | None, unmade: Callable[[str], bool] | None = None
) -> Identity:
    """Data, models and code count by their contents, so they may move but not change.

    Settings that name something which is `unmade` as yet are left out.
    """
    values = {name: value for name, value in plain(settings).items() if name not in _FREE}
    values = {name: v for name, v in values.items() if not (unmade and any(map(unmade, locations({name: v}))))}
    values["columns"] = {field: column for field, column in settings.columns.items() if field != "unused"}
    for name in (name for name in _MODELS if values.get(name)):
        specs = [*zip(as_list(getattr(settings, name)), as_list(values[name]), strict=True)]
        scores = name in ("reward", "judge")
        functions = [(spec, text) for spec, text in specs if callable(spec) or (scores and names_function(spec))]
        values[name] = [Path(text).name if (spec, text) in functions else weights_of(text) for spec, text in specs]
        if functions:
            values[f"{name} code"] = [fingerprint(spec) for spec, _ in functions]
        if folders := [Path(text) for _, text in specs if Path(text).is_dir()]:
            values[f"{name} config, tokenizer and template"] = [*map(_beside_weights, folders)]
    if (template := values.get("chat_template")) and (path := Path(template)).exists():
        values["chat_template text"] = _beside_weights(path) if path.is_dir() else digest(path)
    for name in ("data", "sft_data", "text"):
        if values.get(name):
            read = rows if rows and name == "data" else data.load(values[name])
            read = read.best if read.best and (command == "sft" or name == "sft_data") else read
            values[name] = f"{read.rows} rows, contents {read.fingerprint}"
    return json.loads(json.dumps({"command": command} | values))


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def changes(settings: Job, now: Identity, stored: Record) -> list[str]:
    """How a job differs from a stored one. Training that has not finished may go on with mended code."""
    before = {migrations.RENAMED_SETTINGS.get(name, name): value for name, value in stored.identity.items()}
    if before["command"] != now["command"]:
        return [f"command: was {before['command']}, is now {now['command']}"]
    fields = type(settings).model_fields
    defaults = {name: field.default for name, field in fields.items()} | settings.implied(before)
    before = defaults | migrations.EARLIER_BEHAVIOUR | before
    if stored.format == 1:
        before |= {name: _functions_of_format_1(before[name], plain(settings)[name]) for name in now.keys() & _MODELS}
    reread = " (if the file is unchanged, this release reads it differently: see the changelog)" * (stored.format == 1)
    mendable = CODE if stored.running and isinstance(settings, Training) else ()
    return [
        f"{name}: was {before[name]}, is now {value}" + (reread if name in ("data", "sft_data", "text") else "")
        for name, value in now.items()
        if name not in mendable and before.get(name, value) != value
    ]


def _functions_of_format_1(stored: list[str] | None, specs: Any) -> list[str] | None:
    """Training named a function by its whole path, and other commands by its file's digest."""
    names = {}
    for spec in as_list(specs):
        if ":" in spec and (file := source_file(spec)):
            names[f"{spec.rpartition(':')[2]} in code {digest(file)}"] = Path(spec).name
    return stored and [names.get(name, Path(name).name if ".py:" in name else name) for name in stored]


def weights_of(model: str) -> str:
    """A Hub name stands for itself."""
    if not (folder := Path(model)).is_dir():
        return model
    return f"weights {digest(*sorted([*folder.glob('*.safetensors'), *folder.glob('*model*.bin')]))}"


def _beside_weights(folder: Path) -> str:
    """All else that decides what the model does. Of its generation config, only the stop tokens do."""
    files = {file for pattern in (*_MODEL_FILES, *_TEMPLATES) for file in folder.glob(pattern) if file.is_file()}
    parts = [digest(*sorted(files))]
    with suppress(OSError, ValueError):  # loading reports a damaged file
        parts.append(f"stops {json.loads((folder / 'generation_config.json').read_bytes()).get('eos_token_id')}")
    if base := _base_of(str(folder)):
        parts.append(f"on {weights_of(base)}")
    return ", ".join(parts)


def _base_of(model: str) -> str | None:
    with suppress(OSError, ValueError, TypeError):  # loading reports a damaged file
        return adapter_base(model) if Path(model).is_dir() else None
    return None


def check_adapters(values: dict[str, Any]) -> None:
    """Refuses an adapter of ours, named in these settings, whose base no longer has the weights that it had."""
    for model in locations(values):
        base = _base_of(model)
        if base and Path(base).is_dir() and read_lineage(model).base not in (None, weights_of(base)):
            raise UserError(
                f"the adapter {model} was trained on other weights than {base} has now: "
                "use the model/ of the adapter's run, which has the old ones merged in"
            )
