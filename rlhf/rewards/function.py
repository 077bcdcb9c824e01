"""A plain function with TRL's signature as a reward."""

import asyncio
import copy
import inspect
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from rlhf.errors import UserError
from rlhf.rewards.completion import Completion
from rlhf.rewards.event_loop import run_async
from rlhf.rewards.failures import explain
from rlhf.runtime.signals import TimeIsUp, unswallowed, within

_ALWAYS = ("prompts", "completions", "completion_ids")
_LOGGERS = ("log_extra", "log_metric")
_NO_STATE = (
    "takes trainer_state, which is not passed: rewards of different steps are compared when the weights are chosen. "
    "To change a reward during training, branch the run"
)


@dataclass
class Logged:
    """What a function logged in one call, through TRL's `log_extra` and `log_metric`."""

    columns: dict[str, list[Any]] = field(default_factory=dict)
    metrics: dict[str, list[float]] = field(default_factory=dict)

    def log_extra(self, column: str, values: Iterable[Any]) -> None:
        self.columns.setdefault(str(column), []).extend(values)

    def log_metric(self, name: str, value: float) -> None:
        self.metrics.setdefault(str(name), []).append(float(value))


class FunctionReward:
    """Passes TRL's arguments and the data's other `columns`, as far as the function takes them."""

    def __init__(self, function: Callable[..., Any], columns: Collection[str], timeout: float = math.inf) -> None:
        self._timeout, self.logged = timeout, Logged()
        self._function, self.name = function, getattr(function, "__name__", type(function).__name__)
        parameters = inspect.signature(function).parameters.values()
        named = [each for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)]
        required = [each.name for each in named if each.default is each.empty]
        self.needs_environments = "environments" in required
        given = [*_ALWAYS, *sorted({*columns} - {*_ALWAYS, *_LOGGERS, "environments"})]
        offered = [*given, *_LOGGERS, "environments"]
        if "trainer_state" in required and "trainer_state" not in offered:
            raise UserError(f"the reward {self.name} {_NO_STATE}")
        if missing := [name for name in required if name not in offered]:
            raise UserError(
                f"the reward {self.name} needs the column {missing[0]}, and can be given: {', '.join(given)}"
            )
        takes_all = any(each.kind == each.VAR_KEYWORD for each in parameters)
        self.arguments = [name for name in offered if takes_all or name in {each.name for each in named}]

    def __call__(self, completions: Sequence[Completion]) -> list[float | None]:
        if self.needs_environments and all(each.environment is None for each in completions):
            raise UserError(f"the reward {self.name} takes environments, and these completions have none")
        self.logged = Logged()
        call = partial(self._call, completions, self.logged)
        try:
            with unswallowed():
                returned = within(self._timeout, call) if math.isfinite(self._timeout) else call()
        except TimeIsUp:
            raise UserError(
                f"the reward {self.name} gave no scores in {self._timeout:g} s: mend it, or raise reward_timeout"
            ) from None
        if isinstance(returned, _Raised):
            error, found = returned.error, explain(returned.error, completions, self._attempt)
            raise UserError(
                f"the reward {self.name} raised {type(error).__name__}: {error!s:.200}\n\n{found}"
            ) from error
        try:
            if isinstance(returned, str | dict):
                raise TypeError
            scores = [None if score is None else float(score) for score in returned]
        except (TypeError, ValueError, RuntimeError):
            raise UserError(f"the reward {self.name} must return a list of numbers, not {returned!r:.80}") from None
        if len(scores) != len(completions):
            raise UserError(f"the reward {self.name} returned {len(scores)} scores for {len(completions)} completions")
        for column, values in self.logged.columns.items():
            if len(values) != len(completions):
                count = f"{len(values)} values of {column} for {len(completions)} completions"
                raise UserError(f"the reward {self.name} gave log_extra {count}")
        return scores

    def _call(self, completions: Sequence[Completion], logged: Logged) -> Any:
        arguments: dict[str, Any] = {}
        for name in self.arguments:
            if name in _LOGGERS:
                arguments[name] = getattr(logged, name)
            elif name != "environments":  # a copy, so that a function that edits its arguments cannot edit the data
                arguments[name] = [copy.deepcopy(_argument(name, each)) for each in completions]
            elif any(each.environment is not None for each in completions):
                arguments[name] = [each.environment for each in completions]
        try:
            returned = self._function(**arguments)
            if inspect.iscoroutine(returned):
                return run_async(returned)
            return list(returned) if isinstance(returned, Iterator) else returned  # a generator's code runs only now
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            return _Raised(error)

    def _attempt(self, completions: Sequence[Completion]) -> BaseException | None:
        with unswallowed():
            returned = self._call(completions, Logged())
        return returned.error if isinstance(returned, _Raised) else None


@dataclass(frozen=True)
class _Raised:
    error: BaseException


def _argument(name: str, completion: Completion) -> Any:
    if name == "prompts":
        return completion.prompt.content
    if name == "completion_ids":
        return list(completion.ids)
    if name != "completions":
        return completion.prompt.columns.get(name)
    if completion.messages:
        return completion.messages
    # As in TRL, the reply to a conversation is a list of one message.
    if isinstance(completion.reply, str) and not isinstance(completion.prompt.content, str):
        reasoning = {"reasoning_content": completion.reasoning} if completion.reasoning else {}
        return [{"role": "assistant", "content": completion.reply, **reasoning}]
    return completion.reply
