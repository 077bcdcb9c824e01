"""A plain function with TRL's signature as a reward."""

import asyncio
import copy
import inspect
import math
import threading
from collections.abc import Callable, Collection, Coroutine, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, TypeVar

from rlhf.errors import UserError
from rlhf.rewards.completion import Completion
from rlhf.rewards.failures import explain
from rlhf.runtime.signals import TimeIsUp, unswallowed, within

T = TypeVar("T")
_ALWAYS = ("prompts", "completions", "completion_ids")


class FunctionReward:
    """Passes `prompts`, `completions`, `completion_ids` and the data's other `columns`, as far as it takes them."""

    def __init__(self, function: Callable[..., Any], columns: Collection[str], timeout: float = math.inf) -> None:
        self._timeout = timeout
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
        self.arguments = [name for name in offered if takes_all or name in {each.name for each in parameters}]

    def __call__(self, completions: Sequence[Completion]) -> list[float | None]:
        call = partial(self._call, completions)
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
        return scores

    def _call(self, completions: Sequence[Completion]) -> Any:
        # A copy, so that a function that edits its arguments cannot edit the data.
        arguments = {name: [copy.deepcopy(_argument(name, each)) for each in completions] for name in self.arguments}
        try:
            returned = self._function(**arguments)
            if inspect.iscoroutine(returned):
                return run_async(returned)
            return list(returned) if isinstance(returned, Iterator) else returned  # a generator's code runs only now
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            return _Raised(error)

    def _attempt(self, completions: Sequence[Completion]) -> BaseException | None:
        with unswallowed():
            returned = self._call(completions)
        return returned.error if isinstance(returned, _Raised) else None


@dataclass(frozen=True)
class _Raised:
    error: BaseException


def run_async(coroutine: Coroutine[Any, Any, T]) -> T:
    """Waits for it, also under a notebook's own event loop. A stop signal or a time limit cancels it."""
    future = asyncio.run_coroutine_threadsafe(coroutine, _event_loop())
    try:
        return future.result()
    finally:
        future.cancel()


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One loop for all calls, since clients and semaphores bind to the first that they meet."""
    loop = asyncio.new_event_loop()

    def serve() -> None:
        while True:
            with suppress(SystemExit, KeyboardInterrupt):  # these end the loop before its task can report them
                loop.run_forever()

    threading.Thread(target=serve, daemon=True).start()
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
        reasoning = {"reasoning_content": completion.reasoning} if completion.reasoning else {}
        return [{"role": "assistant", "content": completion.reply, **reasoning}]
    return completion.reply
