"""`rlhf run`: the stages of a recipe, one after another, each in a folder of its own."""

import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rlhf import data
from rlhf.config.chain import as_config
from rlhf.errors import UserError
from rlhf.models import Compute
from rlhf.models.loading import load_config
from rlhf.rewards.function import import_function, names_function
from rlhf.runtime.folder import RunFolder
from rlhf.runtime.storage import replacing
from rlhf.stages.evaluate import Evaluation
from rlhf.stages.online import Online
from rlhf.stages.pairs import Pairs
from rlhf.stages.stage import Result, Stage, perform, start
from rlhf.stages.supervised import SFT, RewardTraining
from rlhf.stages.training import Callback, TrainingStage


class _ClosingReport(Evaluation):
    replaces = True  # after more steps of RL, the old report is of a model that is gone


_STAGES: dict[str, Any] = {"sft": SFT, "pairs": Pairs, "reward": RewardTraining, "rl": Online, "eval": _ClosingReport}
_COPIED = ("rl/model", "rl/metrics.jsonl", "rl/prompts_seen.json", "eval/report.json", "eval/report.html")


def run_chain(out: Path, stages: Mapping[str, Any], callbacks: Sequence[Callback] = ()) -> Result:
    cluster, terminal, compute = start(stages["rl"])
    config = as_config(out, stages)
    for name, settings in stages.items():
        _check_inputs(name, settings, out, compute)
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


def _check_inputs(name: str, settings: Any, out: Path, compute: Compute) -> None:
    """A later stage's missing file, column or model should not come to light after hours of earlier ones."""

    def given(*keys: str) -> list[str]:
        values = (getattr(settings, key, None) for key in keys)
        specs = (spec for value in values for spec in (value if isinstance(value, list) else [value]))
        made_here = [out / stage for stage in _STAGES]
        return [spec for spec in specs if isinstance(spec, str) and not any(map(Path(spec).is_relative_to, made_here))]

    for source in given("data"):
        rows = data.load(source, columns=settings.columns, split=settings.split)
        {"sft": rows.demonstrations, "reward": rows.comparisons}.get(name, rows.prompts)()
    for source in given("sft_data", "text"):
        data.load(source).demonstrations()
    for spec in given("model", "reference", "reward", "judge"):
        import_function(spec) if names_function(spec) else load_config(spec, compute)
