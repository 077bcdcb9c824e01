"""The table of commands. The command line, the Python API, recipes and docs/settings.md all read it."""

import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rlhf.config import schema
from rlhf.config.online import CriticOptions
from rlhf.config.settings import Settings


@dataclass(frozen=True)
class Command:
    """`function` takes a `Run` if the command has `outputs`, and otherwise its settings."""

    name: str
    settings: type[Settings]
    function: str  # imported only once the settings have passed their checks
    outputs: tuple[str, ...] = ()  # the files and folders in its run folder; the first is what the user is after
    resumes: bool = False
    loads_torch: bool = True
    algorithm: str | None = None
    positional: str | None = None  # the setting that needs no flag
    hidden: tuple[str, ...] = ()  # settings that its --help leaves out, as they do not apply by default

    @property
    def job(self) -> str:
        """Its name in run.json, and as a stage of a recipe."""
        return "rl" if self.algorithm else self.name

    @property
    def summary(self) -> str:
        summary = (self.settings.__doc__ or "").split(". ")[0].rstrip(".")
        return summary.replace("reward,", f"reward by {self.name.upper()},") if self.algorithm else summary

    def load(self) -> Callable[..., Any]:
        return pkgutil.resolve_name(f"rlhf.{self.function}")


_REPORT = ("report.html", "report.json")
_MODEL = ("model", "prompts_seen.json", "metrics.jsonl")
_POLICY = (*_MODEL, "adapter", "samples.jsonl")


def _online(name: str, hidden: tuple[str, ...] = ()) -> Command:
    return Command(name, schema.OnlineSettings, "commands.rl:rl", _POLICY, resumes=True, algorithm=name, hidden=hidden)


COMMANDS = {
    command.name: command
    for command in [
        Command("run", schema.RunSettings, "commands.chain:run_chain"),
        Command("sft", schema.SFTSettings, "commands.sft:sft", _POLICY, resumes=True),
        Command("reward", schema.RewardSettings, "commands.reward_model:reward", (*_MODEL, *_REPORT), resumes=True),
        _online("ppo"),
        _online("grpo", tuple(CriticOptions.model_fields)),
        _online("rloo", tuple(CriticOptions.model_fields)),
        Command("dpo", schema.DPOSettings, "commands.dpo:dpo", _POLICY, resumes=True),
        Command("inspect", schema.InspectSettings, "commands.inspection:inspect", loads_torch=False),
        Command("sample", schema.SampleSettings, "commands.sample:sample", ("completions.jsonl",), resumes=True),
        Command("pairs", schema.PairsSettings, "commands.pairs:pairs", ("pairs.jsonl",)),
        Command(
            "score", schema.ScoreSettings, "commands.score:score", ("scores.jsonl", *_REPORT), hidden=("max_length",)
        ),
        Command("report", schema.ReportSettings, "commands.report:report", loads_torch=False, positional="runs"),
        Command("eval", schema.EvalSettings, "commands.evaluate:evaluate", (*_REPORT, "completions.jsonl")),
        Command("export", schema.ExportSettings, "commands.export:export", positional="run"),
        Command("chat", schema.ChatSettings, "commands.chat:chat"),
        Command("sanity", schema.SanitySettings, "sanity_checks:run_checks"),
        Command("recipe", schema.RecipeSettings, "commands.recipe:recipe", loads_torch=False, positional="name"),
    ]
}
JOBS = {command.job: command for command in COMMANDS.values() if command.algorithm in (None, "grpo")}
