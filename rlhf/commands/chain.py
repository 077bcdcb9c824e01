"""`rlhf run`: the stages of a recipe, one after another, each in a folder of its own."""

import json
import shutil
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import dropwhile
from pathlib import Path
from typing import Any

from rlhf import data
from rlhf.commands.evaluate import Evaluation
from rlhf.commands.identity import as_list, changes, check_adapters, identity
from rlhf.commands.online import Online
from rlhf.commands.pairs import Pairs
from rlhf.commands.stage import Result, Stage, load_rewards, perform, start, what_was_exported
from rlhf.commands.supervised import SFT, RewardTraining
from rlhf.commands.templating import text_options
from rlhf.commands.training import Callback, TrainingStage
from rlhf.config.chain import as_config
from rlhf.errors import UserError
from rlhf.models import Compute
from rlhf.models.loading import load_config, load_text_side
from rlhf.runtime.folder import Record, RunFolder, read_run
from rlhf.runtime.storage import writing

_STAGES: dict[str, Any] = {"sft": SFT, "pairs": Pairs, "reward": RewardTraining, "rl": Online, "eval": Evaluation}
_COPIED = {"rl": ("model", "metrics.jsonl", "prompts_seen.json"), "eval": ("report.json", "report.html")}


def run_chain(out: Path, stages: Mapping[str, Any], callbacks: Sequence[Callback] = ()) -> Result:
    cluster, terminal, compute = start(stages["rl"])
    config, summary = as_config(out, stages), {}
    folder = RunFolder(out, {"command": "run"}, [*_COPIED["rl"], *_COPIED["eval"]], _other_command)
    terminal.say(f"run: the stages are {', '.join(stages)}")

    def begin() -> None:
        folder.read()
        finished = {name: _check_folder(name, settings, out) for name, settings in stages.items()}
        if unfinished := [*dropwhile(finished.get, stages)]:
            folder.check_outputs()
        for name in unfinished:
            _check_inputs(name, stages[name], out, compute, load=name != next(iter(stages)))
        if not (out / "run.json").exists():  # a stage may yet refuse changed settings, so an old config stays
            folder.lock()
            folder.begin(config)

    def refuse_to_undermine(stage: Stage[Any]) -> None:
        names = list(stages)
        later = names[names.index(stage.out.name) + 1 : -1]
        if stage.finished and not stage.is_done and any((out / name / "run.json").exists() for name in later):
            raise UserError(
                f"later stages in {out} were built on the finished {stage.out.name} stage, so it cannot change: "
                "use --rl.steps for more RL, or choose another --out"
            )

    try:
        cluster.on_main(begin)
        for name, settings in stages.items():
            kind = _STAGES[name]
            stage = kind(settings, callbacks) if issubclass(kind, TrainingStage) else kind(settings)
            stage.chained = True
            summary[name] = perform(stage, refuse_to_undermine).summary
        for notice in cluster.on_main(lambda: _copy_results(folder, config, summary)):
            terminal.say(f"run: {notice}")
    finally:
        folder.close()
    exported = what_was_exported(summary["rl"]) and f"RL {what_was_exported(summary['rl'])}"
    terminal.say(f"Done: {exported}the model is in {out / 'model'} and the report is {out / 'report.html'}")
    return Result(out, summary)


def _other_command(stored: Record) -> list[str]:
    return [] if (command := stored.identity["command"]) == "run" else [f"command: was {command}, is now run"]


def _copy_results(folder: RunFolder, config: Mapping[str, Any], summary: Mapping[str, Any]) -> list[str]:
    """Copies what the last stages wrote to the top, unless it is there. Returns notices for the user."""
    sources, finished = {}, folder.record.finished  # format 1 kept no summary here
    is_there = finished is not None and json.dumps(finished.get("summary", summary)) == json.dumps(summary)
    for stage, outputs in _COPIED.items():
        record = read_run(folder.path / stage)
        for name, stamps in sorted(record.files.items()) if record else ():
            if Path(name).parts[0] in outputs and (folder.path / stage / name).exists():
                sources[name.replace(".new.md", ".md")] = folder.path / stage / name  # our card, if the user edited one
                if not name.endswith((".md", ".jsonl")):  # the card and the log follow the summary
                    is_there &= folder.record.files.get(name, [])[-1:] == stamps[-1:] and (folder.path / name).exists()
    if is_there:
        return []
    folder.lock()
    notices = folder.begin(config)
    with writing(folder.path):
        for name, source in sources.items():
            (folder.staging / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, folder.staging / name)
    return notices + folder.finish({}, summary)


def _is_made_here(out: Path, place: str) -> bool:
    return any(Path(place).absolute().is_relative_to(out / stage) for stage in _STAGES)


def _check_folder(name: str, settings: Any, out: Path) -> bool:
    """Refuses a folder with another job in it, before any stage runs. Returns whether the stage has finished."""
    kind, stored = _STAGES[name], read_run(out / name)
    known = {}
    if stored:
        made_here = any(_is_made_here(out, source) for source in settings.data)
        rows = None if made_here else data.load(settings.data, columns=settings.columns, split=settings.split)
        known = identity(kind.COMMAND, settings, rows, partial(_is_made_here, out))
    folder = RunFolder(out / name, known, kind.OUTPUTS, partial(changes, settings, known))
    folder.read(replace=name == "eval")
    finished = folder.holds({key: value for key, value in settings if key in ("steps", "epochs")})
    if stored and stored.finished and name == "eval" and not stored.chained and not (out / "rl" / "model").exists():
        raise UserError(f"{out / name} holds another job, so choose another --out")
    if not finished:
        folder.check_outputs()
    return finished


def _check_inputs(name: str, settings: Any, out: Path, compute: Compute, *, load: bool) -> None:
    """A later stage's missing file, column, label or model should not come to light after hours of earlier ones."""

    def given(key: str) -> list[Any]:
        return [
            spec for spec in as_list(getattr(settings, key, None)) if callable(spec) or not _is_made_here(out, spec)
        ]

    check_adapters({key: given(key) for key in ("model", "reference", "reward", "judge")})
    for source in (*given("sft_data"), *given("text")):
        data.load(source).demonstrations()
    for model in (*given("model"), *given("reference")) if name != "reward" else ():
        options = text_options(settings, model, compute) if model in as_list(settings.model) else {}
        context = load_text_side(model, compute, **options)[1]
        settings.longest_prompt(context, getattr(settings, "max_new_tokens", 0))
    for model in given("model") if name == "reward" else ():
        load_config(model, compute)
    if sources := given("data"):
        rows = data.load(sources, columns=settings.columns, split=settings.split)
        {"sft": rows.demonstrations, "reward": rows.comparisons}.get(name, rows.prompts)()
        for role in ("reward", "judge"):
            if load and given(role):  # the first stage is about to load its own
                load_rewards(settings.model_copy(update={role: given(role), "reward_weight": []}), role, rows, compute)
