"""`rlhf run`: the stages of a recipe, one after another, each in a folder of its own."""

import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rlhf import data
from rlhf.config.validation import plain
from rlhf.engine.loading import load_config
from rlhf.rewards.function import import_function, names_function
from rlhf.runtime.folder import RunFolder
from rlhf.runtime.storage import replacing
from rlhf.stages.evaluate import Evaluation
from rlhf.stages.labelling import Pairs
from rlhf.stages.online import Online
from rlhf.stages.stage import Result, perform, start
from rlhf.stages.supervised import SFT, RewardTraining
from rlhf.stages.training import Callback, TrainingStage

_STAGES: dict[str, Any] = {"sft": SFT, "pairs": Pairs, "reward": RewardTraining, "rl": Online, "eval": Evaluation}
_COPIED = ("rl/model", "rl/metrics.jsonl", "rl/prompts_seen.json", "eval/report.json", "eval/report.html")


def run_chain(out: Path, stages: Mapping[str, Any], callbacks: Sequence[Callback] = ()) -> Result:
    cluster, terminal, compute = start(stages["rl"])
    for name, settings in stages.items():
        _check_inputs(name, settings, out, compute)
    sections = {name: {key: v for key, v in plain(each).items() if key != "out"} for name, each in stages.items()}
    folder = RunFolder(out, {"command": "run"})
    try:
        cluster.on_main(folder.open)
        first = next(iter(stages.values()))
        config = {"model": first.model, "out": str(out), **_unwired(sections, out)}
        cluster.on_main(lambda: (out / "run.json").exists() or folder.begin(config))
        summary = {}
        for name, settings in stages.items():
            kind = _STAGES[name]
            if name == "eval":
                cluster.on_main(lambda: _discard_stale_report(out, stages["rl"]))
            summary[name] = perform(
                kind(settings, callbacks) if issubclass(kind, TrainingStage) else kind(settings)
            ).summary
        cluster.on_main(lambda: (folder.begin(config), _copy_results(out), folder.finish({}))[-1])
    finally:
        folder.close()
    terminal.say(f"Done. The model is in {out / 'model'} and the report is {out / 'report.html'}")
    return Result(out, summary)


def _inside(location: object, out: Path) -> bool:
    """Whether it is one stage's result, for the next."""
    return isinstance(location, str) and any(
        Path(location).is_relative_to(out.resolve() / name) or Path(location).is_relative_to(out / name)
        for name in _STAGES
    )


def _unwired(sections: Mapping[str, Mapping[str, Any]], out: Path) -> dict[str, Any]:
    """Without the links between stages, so that the saved config can be run into another folder."""

    def linked(value: Any) -> bool:
        return _inside(value[0] if isinstance(value, list) and len(value) == 1 else value, out)

    return {name: {key: v for key, v in section.items() if not linked(v)} for name, section in sections.items()}


def _check_inputs(name: str, settings: Any, out: Path, compute: Any) -> None:
    """A later stage's missing file or model should not come to light after hours of the earlier ones."""
    if not _inside(settings.data, out):
        rows = data.load(settings.data, columns=settings.columns, split=settings.split)
        {"sft": rows.demonstrations, "reward": rows.comparisons}.get(name, rows.prompts)()
    for value in (getattr(settings, key, None) for key in ("model", "reference", "reward", "judge")):
        for spec in value if isinstance(value, list) else [value]:
            if isinstance(spec, str) and not _inside(spec, out):
                import_function(spec) if names_function(spec) else load_config(spec, compute)


def _discard_stale_report(out: Path, settings: Any) -> None:
    """After more steps of RL, the report is of a model that is gone."""
    record = out / "eval" / "run.json"
    if record.exists() and record.stat().st_mtime < (out / "rl" / "model").stat().st_mtime:
        RunFolder(out / "eval", {}).finish(None)


def _copy_results(out: Path) -> None:
    for source in (out / name for name in _COPIED):
        with replacing(out / source.name) as copy:
            (shutil.copytree if source.is_dir() else shutil.copyfile)(source, copy)
