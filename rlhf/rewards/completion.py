"""What a reward is given, and what it must be."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from rlhf.data.examples import Content, Ids, Message, Prompt


@dataclass(frozen=True)
class Completion:
    """In an episode of several turns, `reply` and `reasoning` are those of the last, and `messages` holds them all."""

    prompt: Prompt
    reply: Content
    ids: Ids = ()  # as sampled; a reply read from a file has none
    reasoning: str = ""  # what a sampled reply thought first, be it in `reply` between tags or in a channel of its own
    messages: list[Message] | None = None  # after the prompt: the assistant's, tools' results, and observations
    environment: Any = field(default=None, compare=False)  # the episode's object, until it has been scored
    environment_reward: float | None = None  # the sum of its turns' rewards and of `get_reward()`

    @property
    def content(self) -> Content:
        """All that followed the prompt."""
        return self.messages or self.reply


class Reward(Protocol):
    @property
    def name(self) -> str: ...

    def __call__(self, completions: Sequence[Completion]) -> list[float | None]:
        """None says that this reward does not apply, and NaN that it failed."""
