"""What a row of a user's file becomes: first typed text, then token ids."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, Self, TypeVar

Message = dict[str, Any]
Content = str | list[Message]
"""Raw text, or the turns of a conversation."""

Ids = tuple[int, ...]
T = TypeVar("T")
MAX_ANSWERS = 64
"""A comparison goes through the model in one piece, so a prompt with more answers than this gives several."""


def shared_length(first: Sequence[T], second: Sequence[T]) -> int:
    """Of the opening that two texts, or two sequences of ids, have in common."""
    differences = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


@dataclass(frozen=True, slots=True)
class Prompt:
    """Something to reply to. `columns` holds the rest of its row, for reward functions."""

    content: Content
    columns: Mapping[str, Any] = field(default_factory=dict)
    origin: Content | None = field(default=None, compare=False, repr=False)
    """The content before it was shortened, so that a length limit cannot move it across a split."""


@dataclass(frozen=True, slots=True)
class Demonstration:
    """A prompt and what should follow. In a reply of several turns, each of the assistant's is a target."""

    prompt: Prompt
    reply: Content


@dataclass(frozen=True, slots=True)
class Preference:
    """One pair as a row gave it, before pairs are grouped by prompt."""

    prompt: Prompt
    chosen: Content
    rejected: Content
    margin: float = 0.0


Example = Preference | Demonstration | Prompt


def prompt_in(example: Example) -> Prompt:
    return example if isinstance(example, Prompt) else example.prompt


@dataclass(frozen=True, slots=True)
class Pair:
    """A preference between two answers to one prompt, given by their positions."""

    chosen: int
    rejected: int
    margin: float = 0.0


@dataclass(frozen=True, slots=True)
class Comparison:
    """A prompt, each of its distinct answers once, and every preference between them."""

    prompt: Prompt
    answers: tuple[Content, ...]
    pairs: tuple[Pair, ...]

    def only(self, pairs: Sequence[Pair]) -> tuple["Comparison", list[int]]:
        """With just `pairs` and the answers that they name, and where those answers stood."""
        used = sorted({side for pair in pairs for side in (pair.chosen, pair.rejected)})
        renumbered = tuple(Pair(used.index(pair.chosen), used.index(pair.rejected), pair.margin) for pair in pairs)
        return Comparison(self.prompt, tuple(self.answers[side] for side in used), renumbered), used


@dataclass(frozen=True, slots=True)
class EncodedPrompt:
    """A prompt as it was kept (perhaps without its oldest turns), and the ids that the model continues."""

    prompt: Prompt
    ids: Ids


@dataclass(frozen=True, slots=True)
class Transcript:
    """Token ids, and the half-open spans of them that the model is to produce. No span starts at 0."""

    ids: Ids
    spans: tuple[tuple[int, int], ...]
    origin: Demonstration | None = field(default=None, compare=False, repr=False)

    @classmethod
    def of(cls, prompt: Ids, reply: Ids) -> Self:
        return cls(prompt + reply, ((len(prompt), len(prompt) + len(reply)),))


@dataclass(frozen=True, slots=True)
class EncodedComparison:
    """A comparison as it was kept, and one transcript of prompt plus answer for each of its answers."""

    comparison: Comparison
    transcripts: tuple[Transcript, ...]


@dataclass(frozen=True, slots=True)
class Encoded(Generic[T]):
    """What was kept, how many were dropped for each reason, and how many of the kept were shortened."""

    items: list[T]
    dropped: dict[str, int]
    shortened: int


class Unusable(Exception):
    """A well-formed example that cannot be trained on. The message is the reason that it is counted under."""
