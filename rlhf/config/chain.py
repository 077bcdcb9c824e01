"""The settings of `rlhf run`: a section for each stage, and the wiring from one stage to the next."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rlhf.config.commands import JOBS
from rlhf.config.paths import locations
from rlhf.config.rollout import SamplingOptions, ToolOptions
from rlhf.config.schema import COMPANIONS, EVERY_STAGE, POLICY_STAGES, RL_ONLY, STAGES, RunSettings
from rlhf.config.settings import Settings
from rlhf.config.validation import overridden, plain, plain_value, validate
from rlhf.errors import UserError

SECTIONS = {name: JOBS[name].settings for name in STAGES}
_FROM_RL = [  # the report takes each group from RL, unless it sets the group's first
    *([name] for group in (SamplingOptions, ToolOptions) for name in group.model_fields),
    *(["max_length"], ["reward_timeout"], *COMPANIONS),
]


def plan(file: dict[str, Any], flags: dict[str, Any]) -> tuple[Path, dict[str, Any]]:
    """The run's folder and each stage's settings, all checked before any stage starts.

    A setting at the top applies to every stage that has it. A section overrides that, and flags override the file.
    A stage whose result no other stage reads is left out.
    """
    if (file | flags).get("rl") is None:
        raise UserError("`rlhf run` takes a config with an rl section, such as quickstart. Others are for one command")
    top = dict(validate(RunSettings, file | flags))
    out, policy, stages = Path(top["out"]).expanduser().resolve(), top["model"], {}

    def add(name: str, **wiring: Any) -> Any:
        names = (
            EVERY_STAGE + (RL_ONLY if name == "rl" else []) + (POLICY_STAGES if name in ("sft", "pairs", "rl") else [])
        )
        shared = [key for key in names if key in SECTIONS[name].model_fields]
        layers = [{key: each[key] for key in shared if key in each} | (each.get(name) or {}) for each in (file, flags)]
        values = {"model": policy, **wiring} | overridden(SECTIONS[name], *layers)
        stages[name] = validate(SECTIONS[name], values | {"out": out / name}, f"{name}.")
        return stages[name]

    if top["sft"] is not None:
        add("sft")
        policy = str(out / "sft" / "model")
    labelled: dict[str, Any] = {}
    if top["pairs"] is not None:
        add("pairs")
        labelled = {"data": out / "pairs" / "pairs.jsonl"}
    learned: dict[str, Any] = {}
    if top["reward"] is not None or labelled:
        add("reward", **labelled)
        learned = {"reward": out / "reward" / "model"}
    rl = add("rl", **learned)

    # The report gets the file's sampling settings by way of RL, whose own section or flags may have changed them.
    file = {name: value for name, value in file.items() if [name] not in _FROM_RL}
    own = (file.get("eval") or {}) | (flags.get("eval") or {})
    inherited = [name for group in _FROM_RL if group[0] not in own for name in group]
    add("eval", model=out / "rl" / "model", reference=rl.model, **{name: _of_rl(rl)[name] for name in inherited})
    for name in reversed(SECTIONS):
        if name not in ("rl", "eval") and not any(reads(each, out / name) for each in stages.values()):
            stages.pop(name, None)
    return out, stages


def _of_rl(rl: Any) -> dict[str, Any]:
    """RL's settings as the report takes them: it reads the held-out data, if that is apart."""
    return dict(rl) | ({"data": [rl.eval_data], "split": rl.eval_split} if rl.eval_data else {})


def reads(settings: Settings, folder: Path) -> bool:
    """Whether a stage takes a model or data from `folder`."""
    return any(Path(place).expanduser().resolve().is_relative_to(folder) for place in locations(dict(settings)))


def as_config(out: Path, stages: Mapping[str, Any]) -> dict[str, Any]:
    """The planned stages without what `plan` wires in, so that another folder, model or data reaches them all."""
    first = next(iter(stages.values())).model
    policy = str(out / "sft" / "model") if "sft" in stages else first
    rl = plain(stages["rl"])
    wiring = {
        "sft": {"model": first},
        "pairs": {"model": policy},
        "reward": {"model": policy, "data": [str(out / "pairs" / "pairs.jsonl")]},
        "rl": {"model": policy, "reward": [str(out / "reward" / "model")]},
        "eval": {"model": [str(out / "rl" / "model")], "reference": rl["model"]},
    }
    for group in _FROM_RL:
        if getattr(stages["eval"], group[0]) == _of_rl(stages["rl"])[group[0]]:
            wiring["eval"] |= {name: plain_value(_of_rl(stages["rl"])[name]) for name in group}
    sections = {
        name: {key: value for key, value in plain(each).items() if value != wiring[name].get(key, ...) and key != "out"}
        for name, each in stages.items()
    }
    return {"model": first, "out": str(out), **sections}
