"""What a reward is given, and what it must be."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from rlhf.data.examples import Content, Ids, Prompt


@dataclass(frozen=True)
class Completion:
    prompt: Prompt
    reply: Content
    ids: Ids = ()  # as sampled; a reply read from a file has none
    reasoning: str = ""  # what a sampled reply thought first, be it in `reply` between tags or in a channel of its own


class Reward(Protocol):
    name: str

    def __call__(self, completions: Sequence[Completion]) -> list[float | None]:
        """None says that this reward does not apply, and NaN that it failed."""
