"""`rlhf run`: the stages of a recipe, one after another, each in a folder of its own."""

import json
import shutil
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import dropwhile
from pathlib import Path
from typing import Any

from rlhf import data
from rlhf.commands.models import text_options
from rlhf.commands.rewards import build_reward
from rlhf.config.chain import as_config
from rlhf.config.commands import JOBS
from rlhf.config.fields import Mark, as_list, marked
from rlhf.config.schema import STAGES
from rlhf.errors import UserError
from rlhf.models import Compute
from rlhf.models.loading import load_config, load_text_side
from rlhf.runs.identity import changes, check_adapters, identity, read_data
from rlhf.runs.result import Result, what_was_exported
from rlhf.runs.run import Callback, Run, extent, start
from rlhf.runtime.folder import Record, RunFolder, read_run
from rlhf.runtime.host import borrowed
from rlhf.runtime.storage import writing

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

    try:
        with terminal.heartbeat("run"):
            cluster.on_main(begin)
        for at, (name, settings) in enumerate(stages.items()):
            with borrowed(settings.seed), Run(JOBS[name], settings, callbacks, chained=True) as run:
                if run.finished and not run.is_done:
                    _refuse_to_undermine(out, name, later=[*stages][at + 1 : -1])
                summary[name] = run.complete(run.command.load()).summary
        for notice in cluster.on_main(lambda: _copy_results(folder, config, summary)):
            terminal.say(f"run: {notice}")
    finally:
        folder.close()
    exported = what_was_exported(summary["rl"]) and f"RL {what_was_exported(summary['rl'])}"
    terminal.say(f"Done: {exported}the model is in {out / 'model'} and the report is {out / 'report.html'}")
    return Result(out, summary)


def _refuse_to_undermine(out: Path, name: str, later: Sequence[str]) -> None:
    if any((out / each / "run.json").exists() for each in later):
        raise UserError(
            f"later stages in {out} were built on the finished {name} stage, so it cannot change: "
            "use --rl.steps for more RL, or choose another --out"
        )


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


def _is_made_here(out: Path, place: Any) -> bool:
    return isinstance(place, str) and any(Path(place).absolute().is_relative_to(out / stage) for stage in STAGES)


def _check_folder(name: str, settings: Any, out: Path) -> bool:
    """Refuses a folder with another job in it, before any stage runs. Returns whether the stage has finished."""
    stored, known = read_run(out / name), {}
    if stored:
        made_here = any(_is_made_here(out, source) for source in settings.data)
        rows = None if made_here else read_data(settings)
        known = identity(name, settings, rows, partial(_is_made_here, out))
    folder = RunFolder(out / name, known, JOBS[name].outputs, partial(changes, settings, known))
    folder.read(replace=name == "eval")
    finished = folder.holds(extent(settings))
    if stored and stored.finished and name == "eval" and not stored.chained and not (out / "rl" / "model").exists():
        raise UserError(f"{out / name} holds another job, so choose another --out")
    if not finished:
        folder.check_outputs()
    return finished


def _check_inputs(name: str, settings: Any, out: Path, compute: Compute, *, load: bool) -> None:
    """A later stage's missing file, column, label or model should not come to light after hours of earlier ones."""

    def given(key: str) -> list[Any]:
        return [spec for spec in as_list(getattr(settings, key, None)) if not _is_made_here(out, spec)]

    check_adapters({key: given(key) for key in marked(settings, Mark.MODEL)})
    for source in (*given("sft_data"), *given("text")):
        data.load(source).demonstrations()
    if given("eval_data"):
        read_data(settings, "eval_data")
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
                build_reward(settings.model_copy(update={role: given(role), "reward_weight": []}), role, rows, compute)
