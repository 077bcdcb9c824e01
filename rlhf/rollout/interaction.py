"""The tools and the environment that episodes interact with, and the limits on that."""

import inspect
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from rlhf.data.examples import Content, Unusable
from rlhf.data.renderer import Renderer
from rlhf.data.turns import as_turns
from rlhf.errors import UserError
from rlhf.rewards.importing import user_frames, user_traceback
from rlhf.rollout.worker import CallFailed, Worker

_NEVER_TOOLS = ("reset", "get_reward", "close")
_CALLS_TO_SUCCEED = 256  # a tool that has failed this often, and never worked, is broken


class Interaction:
    """`tools` are functions with type hints and docstrings. `environment_factory` makes an object for each episode.

    The object has `reset(**row)`, and may have `get_reward()` and `close()`. With a `step(text)` that returns
    Gymnasium's five values, it gets each reply. Otherwise its other public methods are tools, as in TRL.
    """

    def __init__(
        self,
        tools: Sequence[Callable[..., Any]] = (),
        environment_factory: Callable[[], Any] | None = None,
        *,
        max_turns: int,
        max_episode_tokens: int,
        timeout: float,
        concurrent_calls: int,
        say: Callable[[str], None] = lambda message: None,
    ) -> None:
        self.factory, self._say = environment_factory, say
        self.timeout, self.concurrent_calls = timeout, concurrent_calls
        self.max_turns, self.max_episode_tokens = max_turns, max_episode_tokens
        self.name = "environment"
        self.functions = {_schema(tool)["function"]["name"]: tool for tool in tools}
        kind = self._environment_class(environment_factory) if environment_factory else object
        members = dict(inspect.getmembers(kind, inspect.isfunction))
        if environment_factory and "reset" not in members:
            raise UserError(f"the environment {kind.__name__} needs a method reset(**row)")
        self.name, self._reset = kind.__name__, members.get("reset")
        self.steps = "step" in members and _returns_tuple(members["step"])
        self.has_reward = self.steps or "get_reward" in members
        methods = [] if self.steps else [name for name in members if name[0] != "_" and name not in _NEVER_TOOLS]
        self.schemas = [*map(_schema, tools), *(_schema(members[name]) for name in methods)]
        self.tool_names = [each["function"]["name"] for each in self.schemas]
        if repeated := {name for name in self.tool_names if self.tool_names.count(name) > 1}:
            raise UserError(f"two tools are named {min(repeated)}")
        self._failures: dict[str, int] = {}
        self._working: set[str] = set()
        self._said_unusable = False

    def opening(self, prompt: Content, observation: str) -> Content:
        """The prompt with the tools, and as in TRL, with the first observation right after its last words."""
        if isinstance(prompt, str) and not self.schemas:
            return prompt + observation
        *earlier, last = as_turns(prompt, "user")
        first, *rest = *earlier, last | {"content": last["content"] + observation}
        return [first | {"tools": self.schemas} if self.schemas else first, *rest]

    def check(self, renderer: Renderer) -> None:
        """Raises UserError if calls in the model's chat template could not be read."""
        try:
            if self.schemas:
                renderer.dialogue(self.opening("?", "")).check_calls()
        except Unusable as reason:
            raise UserError(
                f"this model cannot use tools ({reason}). Give its tokenizer a response_template, set chat_template to "
                "another, or use an environment with step(text)"
            ) from None

    def reset_arguments(self, row: Mapping[str, Any]) -> dict[str, Any]:
        """The part of `row` that `reset` takes."""
        return {name: row[name] for name in self.columns(row)}

    def columns(self, offered: Iterable[str]) -> list[str]:
        """Which of these `reset` takes."""
        parameters = inspect.signature(self._reset).parameters if self._reset else {}
        takes_all = any(each.kind == each.VAR_KEYWORD for each in parameters.values())
        return [name for name in offered if (takes_all or name in parameters) and name != "self"]

    @property
    def wants_seed(self) -> bool:
        return self._reset is not None and "seed" in inspect.signature(self._reset).parameters

    def note(self, outcomes: Sequence[tuple[str, CallFailed | None]]) -> None:
        """Takes the names of calls with their failures. Tells of each one's first, and stops if a tool never works."""
        self._working.update(name for name, failure in outcomes if failure is None)
        for name, failure in outcomes:
            if failure is None:
                continue
            self._failures[name] = self._failures.get(name, 0) + 1
            if self._failures[name] == 1:
                self._say(f"{self.describe(name, failure)}. Later failures of {name} are only counted.")
            if name in self.tool_names and name not in self._working and self._failures[name] >= _CALLS_TO_SUCCEED:
                cause = self.describe(name, failure, traceback=True)
                raise UserError(f"all {_CALLS_TO_SUCCEED} calls of a tool have failed: {cause}")

    def note_unusable(self, cause: str) -> None:
        """Tells of the first episode whose text the model cannot read."""
        if not self._said_unusable:
            self._said_unusable = True
            self._say(f"an episode gets no score: {cause}. Later ones are only counted.")

    def describe(self, name: str, failure: CallFailed, *, traceback: bool = False) -> str:
        error, who = failure.error, name if name in self.functions else f"{self.name}.{name}"
        if error is None:
            return f"{who} gave no answer within tool_timeout, {self.timeout:g} s"
        cause = f"{who} raised {type(error).__name__}: {error!s:.200}"
        return f"{cause}\n\n{user_traceback(error)}" if traceback and user_frames(error) else cause

    def _environment_class(self, factory: Callable[[], Any]) -> type:
        """A factory that is no class has to make an object to show it."""
        if isinstance(factory, type):
            return factory
        worker = Worker(self.timeout)
        try:
            environment = worker.call(factory)
            with suppress(CallFailed):  # it was never reset, which its `close` may rely on
                worker.call(getattr(environment, "close", lambda: None))
        except CallFailed as failure:
            raise UserError(self.describe("__init__", failure, traceback=True)) from failure.error
        finally:
            worker.stop()
        return type(environment)


def _returns_tuple(step: Callable[..., Any]) -> bool:
    """One of TRL's environments may have a tool named `step`. Its annotation tells."""
    annotation = inspect.signature(step).return_annotation
    return annotation is inspect.Signature.empty or bool(re.search(r"\b[Tt]uple\b", str(annotation)))


def _schema(tool: Callable[..., Any]) -> dict[str, Any]:
    from transformers.utils import get_json_schema

    try:
        return get_json_schema(tool)
    except Exception as error:
        raise UserError(
            f"the tool {getattr(tool, '__qualname__', tool)} needs type hints and a docstring with an Args section: "
            f"{error}"
        ) from None
