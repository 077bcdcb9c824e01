"""A call for each command. Each takes a `config` (a YAML file or a recipe's name) and settings that override it."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Unpack

from rlhf.commands.dispatch import Callbacks, Config, by_hand, call

if TYPE_CHECKING:
    from rlhf.commands.job import Job
    from rlhf.config import keywords
    from rlhf.data import Inspection
    from rlhf.runs.result import Result


def run(config: Config = None, *, callbacks: Callbacks = (), **settings: Unpack[keywords.Run]) -> Result:
    """Chain the stages of a recipe. A stage's own settings go in a dict: `rl={"steps": 10}`."""
    return call("run", config, settings, callbacks)


def sft(config: Config = None, *, callbacks: Callbacks = (), **settings: Unpack[keywords.SFT]) -> Result:
    """Fine-tune a model on demonstrations."""
    return call("sft", config, settings, callbacks)


def reward(config: Config = None, *, callbacks: Callbacks = (), **settings: Unpack[keywords.Reward]) -> Result:
    """Train a reward model on preferences."""
    return call("reward", config, settings, callbacks)


def dpo(config: Config = None, *, callbacks: Callbacks = (), **settings: Unpack[keywords.DPO]) -> Result:
    """Train a model on preferences directly."""
    return call("dpo", config, settings, callbacks)


def ppo(config: Config = None, *, callbacks: Callbacks = (), **settings: Unpack[keywords.Online]) -> Result:
    """Train against a reward with PPO."""
    return call("ppo", config, settings, callbacks)


def grpo(config: Config = None, *, callbacks: Callbacks = (), **settings: Unpack[keywords.Online]) -> Result:
    """Train against a reward with GRPO, or with the variant named by `algorithm`."""
    return call("grpo", config, settings, callbacks)


def rloo(config: Config = None, *, callbacks: Callbacks = (), **settings: Unpack[keywords.Online]) -> Result:
    """Train against a reward with RLOO."""
    return call("rloo", config, settings, callbacks)


def online(config: Config = None, *, callbacks: Callbacks = (), **settings: Unpack[keywords.Online]) -> Job:
    """An RL run to step by hand: `with online(...) as job`, then `job.step()`, and `job.run()` to finish."""
    return by_hand(config, settings, callbacks)


def sample(config: Config = None, **settings: Unpack[keywords.Sample]) -> Result:
    """Write completions for some prompts, with their scores if there is a reward."""
    return call("sample", config, settings)


def evaluate(config: Config = None, **settings: Unpack[keywords.Eval]) -> Result:
    """Compare models with their reference, and write the report."""
    return call("eval", config, settings)


def pairs(config: Config = None, **settings: Unpack[keywords.Pairs]) -> Result:
    """Sample a model and rank its completions with a reward, giving preference data."""
    return call("pairs", config, settings)


def score(config: Config = None, **settings: Unpack[keywords.Score]) -> Result:
    """Score the completions in a file."""
    return call("score", config, settings)


def report(*runs: str | Path, out: str | Path | None = None) -> Path:
    """Draw the curves of live or finished runs. Returns the HTML file."""
    return call("report", None, {"runs": runs, "out": out})


def export(run: str | Path, **settings: Unpack[keywords.Export]) -> Path:
    """Write a model from a checkpoint of a run. Returns its folder."""
    return call("export", None, {"run": run, **settings})


def inspect(config: Config = None, **settings: Unpack[keywords.Inspect]) -> Inspection:
    """Show what training would see in a file."""
    return call("inspect", config, settings)


def chat(config: Config = None, **settings: Unpack[keywords.Chat]) -> None:
    """Talk to a model in the terminal."""
    call("chat", config, settings)


def sanity(config: Config = None, **settings: Unpack[keywords.Sanity]) -> None:
    """Check the algorithms against exact answers. A miss raises `UserError`."""
    call("sanity", config, settings)


def recipe(config: Config = None, **settings: Unpack[keywords.Recipe]) -> Path:
    """Copy a shipped recipe and its data out for editing."""
    return call("recipe", config, settings)
