"""A plain function with TRL's signature as a reward."""

import asyncio
import copy
import inspect
import pkgutil
import re
import sys
import threading
import traceback
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import cache
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any

from rlhf.errors import UserError
from rlhf.rewards.completion import Completion

_SPEC = re.compile(r"(.+\.py|[\w.]{2,}):([\w.<>]+)")
_ALWAYS = ("prompts", "completions", "completion_ids")


def names_function(spec: str) -> bool:
    if spec.endswith(".py"):
        raise UserError(f"name the reward function too, as {spec}:function")
    return bool(_SPEC.fullmatch(spec))


def import_function(spec: str) -> Callable[..., Any]:
    """From `file.py:function` or `module:function`."""
    place, name = spec.rsplit(":", 1)
    if place.endswith(".py") and not Path(place).is_file():
        raise UserError(f"cannot load the reward {spec}: there is no such file")
    try:
        function = getattr(_run_file(Path(place)), name) if place.endswith(".py") else pkgutil.resolve_name(spec)
    except Exception as error:
        raise UserError(f"cannot load the reward {spec}: {type(error).__name__}: {error}") from error
    if not callable(function):
        raise UserError(f"the reward {spec} is not a function")
    return function


def source_file(spec: str) -> Path | None:
    """The file that holds the function. A notebook has none."""
    place = spec.rpartition(":")[0]
    if not place.endswith(".py"):
        with suppress(ImportError, ValueError, AttributeError):
            place = find_spec(place).origin or ""  # type: ignore[union-attr]
    return Path(place) if Path(place).is_file() else None


def _run_file(path: Path) -> Any:
    spec: Any = spec_from_file_location(f"rlhf_reward_{path.stem}", path)
    module = sys.modules[spec.name] = module_from_spec(spec)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # it may import its neighbours, as a script could
    spec.loader.exec_module(module)
    return module


class FunctionReward:
    """Passes `prompts`, `completions`, `completion_ids` and the data's other `columns`, as far as it takes them."""

    def __init__(self, function: Callable[..., Any], columns: Collection[str]) -> None:
        self._function, self.name = function, getattr(function, "__name__", type(function).__name__)
        parameters = inspect.signature(function).parameters.values()
        offered = [*_ALWAYS, *sorted(set(columns) - set(_ALWAYS))]
        for parameter in parameters:
            variadic = parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
            if not variadic and parameter.default is parameter.empty and parameter.name not in offered:
                raise UserError(
                    f"the reward {self.name} needs the column {parameter.name}, and can be given: {', '.join(offered)}"
                )
        takes_all = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters)
        self._arguments = [name for name in offered if takes_all or name in {each.name for each in parameters}]

    def __call__(self, completions: Sequence[Completion]) -> list[float | None]:
        # A copy, so that a function that edits its arguments cannot edit the data.
        arguments = {name: [copy.deepcopy(_argument(name, each)) for each in completions] for name in self._arguments}
        try:
            returned = self._function(**arguments)
            if inspect.iscoroutine(returned):
                returned = asyncio.run_coroutine_threadsafe(returned, _event_loop()).result()
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            raise UserError(
                f"the reward {self.name} raised {type(error).__name__}: {error} ({place.filename}, line {place.lineno})"
            ) from error
        try:
            if isinstance(returned, str | dict):
                raise TypeError
            scores = [None if score is None else float(score) for score in returned]
        except (TypeError, ValueError, RuntimeError):
            raise UserError(f"the reward {self.name} must return a list of numbers, not {returned!r:.80}") from None
        if len(scores) != len(completions):
            raise UserError(f"the reward {self.name} returned {len(scores)} scores for {len(completions)} completions")
        return scores


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One loop for all calls, since clients and semaphores bind to the first that they meet."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


def _argument(name: str, completion: Completion) -> Any:
    if name == "prompts":
        return completion.prompt.content
    if name == "completion_ids":
        return list(completion.ids)
    if name != "completions":
        return completion.prompt.columns.get(name)
    # As in TRL, the reply to a conversation is a list of one message.
    if isinstance(completion.reply, str) and not isinstance(completion.prompt.content, str):
        return [{"role": "assistant", "content": completion.reply}]
    return completion.reply
