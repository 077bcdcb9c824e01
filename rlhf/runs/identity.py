"""What makes a job the same job, so that its folder may be resumed or its results kept."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from rlhf import data
from rlhf.config.commands import JOBS
from rlhf.config.fields import Mark, as_list, marked
from rlhf.config.paths import locations
from rlhf.config.schema import JobSettings
from rlhf.config.settings import defaults
from rlhf.config.validation import plain
from rlhf.errors import UserError
from rlhf.models.loading import adapter_base
from rlhf.rewards.fingerprint import fingerprint
from rlhf.rewards.importing import names_code, source_file
from rlhf.runs.lineage import read_lineage
from rlhf.runtime import migrations
from rlhf.runtime.folder import Identity, Record, read_run
from rlhf.runtime.storage import digest

_MODEL_FILES = ("config.json", "adapter_config.json", "*token*", "*vocab*", "merges.txt", "*.model", "*.py")
_TEMPLATES = ("*.jinja", "chat_template.json", "additional_chat_templates/*.jinja")


def identity(
    job: str, settings: JobSettings, rows: data.Data | None, unmade: Callable[[str], bool] | None = None
) -> Identity:
    """Data, models and code count by their contents, so they may move but not change.

    Settings that name something which is `unmade` as yet are left out.
    """
    free = marked(settings, Mark.FREE, Mark.LENGTH)
    values = {name: value for name, value in plain(settings).items() if name not in free}
    values = {name: v for name, v in values.items() if not (unmade and any(map(unmade, locations({name: v}))))}
    values["columns"] = {field: column for field, column in settings.columns.items() if field != "unused"}
    for name in [*filter(values.get, marked(settings, Mark.MODEL, Mark.CODE))]:
        values |= model_identity(settings, name)
    if (template := values.get("chat_template")) and (path := Path(template)).exists():
        values["chat_template text"] = _beside_weights(path) if path.is_dir() else digest(path)
    for name in filter(values.get, marked(settings, Mark.DATA)):
        read = rows if rows and name == "data" else read_data(settings, name)
        read = read.best if read.best and (job == "sft" or name == "sft_data") else read
        values[name] = f"{read.rows} rows, contents {read.fingerprint}"
    if values.get("from_checkpoint") and (origin := _origin(Path(values.pop("from_checkpoint")))):
        values["from_checkpoint"] = origin
    return json.loads(json.dumps({"command": job} | values))


def read_data(settings: JobSettings, name: str = "data") -> data.Data:
    """The data that a setting names. `columns` maps the main data, and the held-out data that goes with it."""
    for source in as_list(getattr(settings, name)):
        if isinstance(source, str) and re.fullmatch(r"<\w+ of [\d,]+ rows?>", source):
            raise UserError(f"the run's {name} was in memory, as a {source[1:-1]}: pass it again")
    if name in ("data", "eval_data"):
        split = getattr(settings, name.replace("data", "split"))
        return data.load(getattr(settings, name), columns=settings.columns, split=split)
    return data.load(getattr(settings, name))


def model_identity(settings: JobSettings, name: str) -> Identity:
    """Of one setting that names models or code."""
    specs = [*zip(as_list(getattr(settings, name)), as_list(plain(settings)[name]), strict=True)]
    may_be_code = name in marked(settings, Mark.CODE)
    functions = [(spec, text) for spec, text in specs if callable(spec) or (may_be_code and names_code(spec))]
    values = {name: [Path(text).name if (spec, text) in functions else weights_of(text) for spec, text in specs]}
    if functions:
        values[f"{name} code"] = [fingerprint(spec) for spec, _ in functions]
    if folders := [Path(text) for _, text in specs if Path(text).is_dir()]:
        values[f"{name} config, tokenizer and template"] = [*map(_beside_weights, folders)]
    return values


def code_of(job: Identity) -> Identity:
    """The fingerprints of the user's code, which may be mended while a job is unfinished."""
    return {name: value for name, value in job.items() if name.endswith(" code")}


def _origin(place: Path) -> str | None:
    """A branch's checkpoint counts by its name and its run's id, since that run deletes it in time."""
    checkpoint = place.parent.name == "checkpoints"
    record = read_run(place.parent.parent if checkpoint else place)
    name = place.name if checkpoint else "the newest checkpoint"
    return f"{name} of the run {record.run_id if record.first_format > 1 else 'of format 1'}" if record else None


def changes(settings: JobSettings, now: Identity, stored: Record) -> list[str]:
    """How a job differs from a stored one, in words. One that has not finished may go on with mended code."""
    if (job := stored.identity["command"]) != now["command"]:
        return [f"command: was {job}, is now {now['command']}"]
    mendable = code_of(now) if stored.running and JOBS[job].resumes else ()
    reread = marked(settings, Mark.DATA) if stored.format == 1 else ()
    return [
        f"{name}: was {was}, is now {now[name]}"
        + " (if the file is unchanged, this release reads it differently: see the changelog)" * (name in reread)
        for name, was in differences(settings, now, stored).items()
        if name not in mendable
    ]


def differences(settings: JobSettings, now: Identity, stored: Record) -> Identity:
    """The stored job's value of whatever is different now."""
    before = {migrations.RENAMED_SETTINGS.get(name, name): value for name, value in stored.identity.items()}
    before = defaults(type(settings), before) | migrations.EARLIER_BEHAVIOUR | before
    if stored.format == 1:
        for name in now.keys() & marked(settings, Mark.MODEL):
            before[name] = _functions_of_format_1(before[name], plain(settings)[name])
    return {name: before[name] for name, value in now.items() if before.get(name, value) != value}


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
