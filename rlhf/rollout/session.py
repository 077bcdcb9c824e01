"""The user's code in one episode: its environment, and the calls that its turns make."""

import copy
import inspect
import math
from collections import Counter
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

from rlhf.data.examples import Message
from rlhf.rollout.interaction import Interaction
from rlhf.rollout.worker import CallFailed, Worker


class Session:
    """Its methods block, each call for no longer than the time limit, and never raise what the user's code raised.

    A tool's failure becomes its result. Any other is kept in `failure`, and costs the episode.
    """

    def __init__(self, interaction: Interaction, stopping: Future[None]) -> None:
        self.interaction, self._stopping, self._worker = interaction, stopping, Worker(interaction.timeout)
        self.environment: Any = None
        self.done = False  # the environment has ended the episode
        self.failure: str | None = None
        self.outcomes: list[tuple[str, CallFailed | None]] = []  # of the calls that reached the user's code
        self.counts: Counter[str] = Counter()
        self.turn_rewards: dict[int, float] = {}
        self.final_reward: float | None = None

    def reset(self, row: Mapping[str, Any]) -> str:
        """Makes the environment. Returns its first observation."""
        if (factory := self.interaction.factory) is None:
            return ""
        self._environment_call("__init__", lambda: setattr(self, "environment", factory()))
        if self.failure:
            return ""
        arguments = copy.deepcopy(self.interaction.reset_arguments(row))
        return self._environment_call("reset", lambda: self.environment.reset(**arguments), _first_observation) or ""

    def step(self, turn: int, text: str) -> list[Message]:
        if not (result := self._environment_call("step", lambda: self.environment.step(text), _step_result)):
            return []
        observation, self.turn_rewards[turn], self.done = result
        return [{"role": "user", "content": observation}]

    def call_tools(self, calls: list[dict[str, Any]]) -> list[Message]:
        """As in TRL, a turn's plain tools run in order, and its async tools side by side."""
        functions = [call["function"] for call in calls]
        with ThreadPoolExecutor(len(functions)) as pool:
            results = [self._start_tool(each["name"], each["arguments"], pool) for each in functions]
        messages = [
            {"role": "tool", "name": each["name"], "content": result()}
            for each, result in zip(functions, results, strict=True)
        ]
        if self.environment is not None:
            self.done = self._environment_call("done", lambda: getattr(self.environment, "done", None)) is True
        return messages

    def score(self) -> None:
        if not self.failure and hasattr(type(self.environment), "get_reward"):
            self.final_reward = self._environment_call("get_reward", self.environment.get_reward, _reward)

    @property
    def reward(self) -> float | None:
        """None if the environment has nothing to say."""
        if self.final_reward is None and not self.interaction.steps:
            return None
        return sum(self.turn_rewards.values(), self.final_reward or 0.0)

    def fail(self, cause: str) -> None:
        """For a cause that is no call's."""
        self.failure = self.failure or cause
        self.interaction.note_unusable(cause)

    def close(self) -> None:
        try:
            if hasattr(type(self.environment), "close"):
                self._worker.call(self.environment.close)
        except CallFailed as failure:
            self._failed("close", failure)
        finally:
            self._worker.stop()

    def _start_tool(self, name: str, arguments: dict[str, Any], pool: ThreadPoolExecutor) -> Callable[[], str]:
        """Returns what gives the result, once `pool` has finished."""
        self.counts["tool_calls"] += 1
        interaction = self.interaction
        try:
            if name not in interaction.tool_names:
                raise TypeError(f"Tool {name} not found.")
            tool = interaction.functions.get(name) or getattr(self.environment, name)
            inspect.signature(tool).bind(**arguments)
        except TypeError as error:  # the model's mistake, and no sign of a broken tool
            self.counts["tool_errors"] += 1
            return partial(str, {"error": str(error)})
        work = partial(tool, **copy.deepcopy(arguments))
        if inspect.iscoroutinefunction(tool):
            return partial(self._result, name, pool.submit(self._apart, work).result)
        return partial(str, self._result(name, partial(self._worker.call, work, self._stopping)))

    def _apart(self, work: Callable[[], Any]) -> Any:
        worker = Worker(self.interaction.timeout)
        try:
            return worker.call(work, self._stopping)
        finally:
            worker.stop()

    def _result(self, name: str, call: Callable[[], Any]) -> str:
        try:
            text = _converted(_text, call())
        except CallFailed as failure:
            self._count(name, failure)
            error = failure.error
            cause = f"No answer in {self.interaction.timeout:g} s." if error is None else str(error)
            return _text({"error": cause or type(error).__name__})
        self.outcomes.append((name, None))
        return text

    def _environment_call(
        self, name: str, work: Callable[[], Any], convert: Callable[[Any], Any] = lambda result: result
    ) -> Any:
        try:
            return _converted(convert, self._worker.call(work, self._stopping))
        except CallFailed as failure:
            self._failed(name, failure)
            return None

    def _failed(self, name: str, failure: CallFailed) -> None:
        self._count(name, failure)
        self.failure = self.failure or self.interaction.describe(name, failure, traceback=True)

    def _count(self, name: str, failure: CallFailed) -> None:
        self.outcomes.append((name, failure))
        self.counts["tool_timeouts" if failure.error is None else "tool_errors"] += 1


def _converted(convert: Callable[[Any], Any], result: Any) -> Any:
    try:
        return convert(result)
    except Exception as error:
        raise CallFailed(error) from None


def _text(value: Any) -> str:
    return str(value).encode(errors="replace").decode()  # half an emoji would crash the tokenizer


def _first_observation(result: Any) -> str:
    match result:
        case tuple((observation, dict())):  # Gymnasium's pair
            return _text(observation)
    return "" if result is None else _text(result)


def _step_result(result: Any) -> tuple[str, float, bool]:
    if not (isinstance(result, tuple) and len(result) == 5):
        raise TypeError(
            f"it must return (observation, reward, terminated, truncated, info), not {result!r:.40}. "
            "To make step a tool, annotate it with -> str"
        )
    observation, reward, terminated, truncated, _ = result
    return "" if observation is None else _text(observation), _reward(reward) or 0.0, bool(terminated or truncated)


def _reward(value: Any) -> float | None:
    if value is not None and not math.isfinite(value):
        raise ValueError(f"its reward is {value}")
    return None if value is None else float(value)
