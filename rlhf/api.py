"""A call for each command. Each takes a `config` (a YAML file or a recipe's name) and settings that override it.

Heavy libraries load only once the settings have passed their checks.
"""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from rlhf.config import schema
from rlhf.config.chain import plan
from rlhf.config.files import copy_recipe, read_config
from rlhf.config.validation import overridden, validate
from rlhf.errors import UserError

if TYPE_CHECKING:
    from rlhf.commands.online import Online
    from rlhf.commands.stage import Result, Stage
    from rlhf.data import Inspection

S = TypeVar("S", bound=schema.Settings)
Config = str | Path | None
Callbacks = Sequence[Callable[[Mapping[str, float]], object]]

_NAMED_BY_COMMANDS = ("ppo", "grpo", "rloo")


def _checked(kind: type[S], config: Config, settings: dict[str, Any], **defaults: Any) -> S:
    return validate(kind, overridden(kind, defaults | (read_config(config) if config else {}), settings))


def _perform(stage: "Stage[Any]") -> "Result":
    from rlhf.commands.stage import perform

    return perform(stage)


def run(config: Config = None, *, callbacks: Callbacks = (), **settings: Any) -> "Result":
    """Chain the stages of a recipe. A stage's own settings go in a dict: `rl={"steps": 10}`."""
    out, stages = plan(read_config(config) if config else {}, settings)
    from rlhf.commands.chain import run_chain

    return run_chain(out, stages, callbacks)


def sft(config: Config = None, *, callbacks: Callbacks = (), **settings: Any) -> "Result":
    """Fine-tune a model on demonstrations."""
    checked = _checked(schema.SFTSettings, config, settings)
    from rlhf.commands.supervised import SFT

    return _perform(SFT(checked, callbacks))


def reward(config: Config = None, *, callbacks: Callbacks = (), **settings: Any) -> "Result":
    """Train a reward model on preferences."""
    checked = _checked(schema.RewardSettings, config, settings)
    from rlhf.commands.supervised import RewardTraining

    return _perform(RewardTraining(checked, callbacks))


def dpo(config: Config = None, *, callbacks: Callbacks = (), **settings: Any) -> "Result":
    """Train a model on preferences directly."""
    checked = _checked(schema.DPOSettings, config, settings)
    from rlhf.commands.supervised import DPO

    return _perform(DPO(checked, callbacks))


def online(config: Config = None, *, callbacks: Callbacks = (), **settings: Any) -> "Online":
    """An RL run to step by hand: `with online(...) as job`, then `job.step()`, and `job.run()` to finish."""
    return _online(None, config, callbacks, settings)


def _online(command: str | None, config: Config, callbacks: Callbacks, settings: dict[str, Any]) -> "Online":
    checked = _checked(schema.OnlineSettings, config, settings, algorithm=command or "grpo")
    if command and checked.algorithm in _NAMED_BY_COMMANDS and checked.algorithm != command:
        raise UserError(f"the command is {command}, but the setting algorithm is {checked.algorithm}")
    from rlhf.commands.online import Online

    return Online(checked, callbacks)


def ppo(config: Config = None, *, callbacks: Callbacks = (), **settings: Any) -> "Result":
    """Train against a reward with PPO."""
    return _perform(_online("ppo", config, callbacks, settings))


def grpo(config: Config = None, *, callbacks: Callbacks = (), **settings: Any) -> "Result":
    """Train against a reward with GRPO, or with the variant named by `algorithm`."""
    return _perform(_online("grpo", config, callbacks, settings))


def rloo(config: Config = None, *, callbacks: Callbacks = (), **settings: Any) -> "Result":
    """Train against a reward with RLOO."""
    return _perform(_online("rloo", config, callbacks, settings))


def evaluate(config: Config = None, **settings: Any) -> "Result":
    """Compare models with their reference, and write the report."""
    checked = _checked(schema.EvalSettings, config, settings)
    from rlhf.commands.evaluate import Evaluation

    return _perform(Evaluation(checked))


def pairs(config: Config = None, **settings: Any) -> "Result":
    """Sample a model and rank its replies with a reward, giving preference data."""
    checked = _checked(schema.PairsSettings, config, settings)
    from rlhf.commands.pairs import Pairs

    return _perform(Pairs(checked))


def score(config: Config = None, **settings: Any) -> "Result":
    """Score the replies in a file."""
    checked = _checked(schema.ScoreSettings, config, settings)
    from rlhf.commands.score import Scoring

    return _perform(Scoring(checked))


def inspect(config: Config = None, **settings: Any) -> "Inspection":
    """Show what training would see in a file."""
    checked = _checked(schema.InspectSettings, config, settings)
    from rlhf.commands import inspection

    return inspection.inspect(checked)


def chat(config: Config = None, **settings: Any) -> None:
    """Talk to a model in the terminal."""
    checked = _checked(schema.ChatSettings, config, settings)
    from rlhf.commands.chat import chat

    chat(checked)


def sanity(config: Config = None, **settings: Any) -> None:
    """Check the algorithms against exact answers. A miss raises `UserError`."""
    checked = _checked(schema.SanitySettings, config, settings)
    from rlhf.sanity_checks import run_checks

    run_checks(checked)


def recipe(config: Config = None, **settings: Any) -> Path:
    """Copy a shipped recipe and its data out for editing."""
    checked = _checked(schema.RecipeSettings, config, settings)
    copy = copy_recipe(checked.name, Path(checked.out))
    print(f"Copied the recipe to {copy}")
    return copy
