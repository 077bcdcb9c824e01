"""From a command's name and settings to its function. Heavy libraries load only once the settings are known good."""

import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rlhf.commands import objects
from rlhf.config.chain import plan
from rlhf.config.commands import COMMANDS, Command
from rlhf.config.files import read_config
from rlhf.config.validation import resolve
from rlhf.errors import UserError
from rlhf.runtime import host

if TYPE_CHECKING:
    from rlhf.commands.job import Job

Config = str | Path | None
Callbacks = Sequence[Callable[[Mapping[str, float]], object]]


def call(name: str, config: Config, given: Mapping[str, Any], callbacks: Callbacks = ()) -> Any:
    """Runs a command, in a run folder if it has one."""
    command = COMMANDS[name]
    with _checked(command, config, given, callbacks) as settings:
        if name == "run":
            with host.borrowed():
                return command.load()(*settings, callbacks)
        if not command.outputs:
            with host.borrowed(getattr(settings, "seed", 0)) if command.loads_torch else host.without_torch():
                return command.load()(settings)

        work = command.load()
        from rlhf.runs.run import Run

        with host.borrowed(settings.seed), Run(command, settings, callbacks) as run:
            return run.complete(work)


def by_hand(config: Config, given: Mapping[str, Any], callbacks: Callbacks) -> "Job":
    """An RL run of any algorithm, for its caller to step."""
    with ExitStack() as stack:
        command = replace(COMMANDS["grpo"], name="online")
        settings = stack.enter_context(_checked(command, config, given, callbacks))
        from rlhf.commands.job import Job
        from rlhf.runs.run import Run

        return Job(Run(command, settings, callbacks), stack.pop_all())


@contextmanager
def _checked(command: Command, config: Config, given: Mapping[str, Any], callbacks: Callbacks) -> Iterator[Any]:
    """The command's settings, with any loaded models among them written to folders."""
    if not (isinstance(callbacks, Sequence) and all(map(callable, callbacks))):
        raise UserError("callbacks must be a list of functions, each of which takes a step's metrics")
    file = read_config(config) if config else {}
    with ExitStack() as stack:
        out = given.get("out", file.get("out")) if command.outputs or command.name == "run" else None
        if not isinstance(out, str | Path):
            out = stack.enter_context(tempfile.TemporaryDirectory())
        flags, loaded = objects.as_settings(given, Path(out).expanduser().resolve() / "inputs")
        settings = plan(file, flags) if command.name == "run" else resolve(command, file, flags)
        stack.enter_context(objects.written(loaded))
        yield settings
