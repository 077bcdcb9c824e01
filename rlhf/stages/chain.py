"""`rlhf run`: the stages of a recipe, one after another, each in a folder of its own."""

import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rlhf import data
from rlhf.config.validation import plain
from rlhf.engine.loading import Compute, load_config
from rlhf.errors import UserError
from rlhf.rewards.function import import_function, names_function
from rlhf.runtime.folder import RunFolder
from rlhf.runtime.storage import replacing
from rlhf.stages.evaluate import Evaluation
from rlhf.stages.labelling import Pairs
from rlhf.stages.online import Online
from rlhf.stages.stage import Result, Stage, perform, start
from rlhf.stages.supervised import SFT, RewardTraining
from rlhf.stages.training import Callback, TrainingStage


class _ClosingReport(Evaluation):
    replaces = True  # after more steps of RL, the old report is of a model that is gone


_STAGES: dict[str, Any] = {"sft": SFT, "pairs": Pairs, "reward": RewardTraining, "rl": Online, "eval": _ClosingReport}
_COPIED = ("rl/model", "rl/metrics.jsonl", "rl/prompts_seen.json", "eval/report.json", "eval/report.html")


def run_chain(out: Path, stages: Mapping[str, Any], callbacks: Sequence[Callback] = ()) -> Result:
    cluster, terminal, compute = start(stages["rl"])
    sections = {name: _own_settings(settings, out) for name, settings in stages.items()}
    for name, settings in stages.items():
        _check_inputs(name, {key: getattr(settings, key) for key in sections[name]}, compute)
    config = {"model": next(iter(stages.values())).model, "out": str(out), **sections}
    folder, summary = RunFolder(out, {"command": "run"}), {}

    def begin() -> None:
        folder.open()
        if not (out / "run.json").exists():  # a stage may yet refuse changed settings, so the old config stays
            folder.begin(config)

    def refuse_to_undermine(stage: Stage[Any]) -> None:
        names = list(stages)
        later = names[names.index(stage.out.name) + 1 : -1]
        if stage.finished and not stage.is_done and any((out / name / "run.json").exists() for name in later):
            raise UserError(
                f"later stages in {out} were built on the finished {stage.out.name} stage, so it cannot change: "
                "use --rl.steps for more RL, or choose another --out"
            )

    def finish() -> None:
        folder.begin(config)
        for source in (out / name for name in _COPIED):
            with replacing(out / source.name) as copy:
                shutil.copytree(source, copy) if source.is_dir() else shutil.copyfile(source, copy)
        folder.finish({})

    try:
        cluster.on_main(begin)
        for name, settings in stages.items():
            kind = _STAGES[name]
            stage = kind(settings, callbacks) if issubclass(kind, TrainingStage) else kind(settings)
            summary[name] = perform(stage, refuse_to_undermine).summary
        cluster.on_main(finish)
    finally:
        folder.close()
    terminal.say(f"Done. The model is in {out / 'model'} and the report is {out / 'report.html'}")
    return Result(out, summary)


def _own_settings(settings: Any, out: Path) -> dict[str, Any]:
    """Without the links between stages, so that the saved config can be run into another folder."""

    def is_link(value: Any) -> bool:
        value = value[0] if isinstance(value, list) and len(value) == 1 else value
        return isinstance(value, str) and any(Path(value).is_relative_to(out / name) for name in _STAGES)

    return {name: value for name, value in plain(settings).items() if not is_link(value)}


def _check_inputs(name: str, section: Mapping[str, Any], compute: Compute) -> None:
    """A later stage's missing file, column or model should not come to light after hours of earlier ones."""
    if "data" in section:
        rows = data.load(section["data"], columns=section["columns"], split=section["split"])
        {"sft": rows.demonstrations, "reward": rows.comparisons}.get(name, rows.prompts)()
    for source in filter(None, map(section.get, ("sft_data", "text"))):
        data.load(source).demonstrations()
    for value in filter(None, map(section.get, ("model", "reference", "reward", "judge"))):
        for spec in value if isinstance(value, list) else [value]:
            if isinstance(spec, str):
                import_function(spec) if names_function(spec) else load_config(spec, compute)
