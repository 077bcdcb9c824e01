"""Which prompts are held out. It depends on the prompt alone, so every stage holds out the same ones."""

import hashlib
import re
from collections.abc import Sequence
from typing import TypeVar

from rlhf.data.examples import (
    Comparison,
    Content,
    Demonstration,
    EncodedComparison,
    EncodedPrompt,
    Prompt,
    Transcript,
)
from rlhf.data.turns import last_prompt, shared_opening, text_of

T = TypeVar("T")
_SENTENCES = re.compile(r".*[.?!:\n]", re.DOTALL)


def is_held_out(prompt: Content, share: float) -> bool:
    """True for about `share` of all prompts. A larger share holds out these and more."""
    return _hash(prompt) < share * 2**64


def prompt_hash(item: object) -> int:
    """The 64 bits that `split` places an item by. Items of any type with the same prompt agree."""
    return _hash(_prompt_of(item))


def _hash(prompt: Content) -> int:
    # Spacing and letter case are ignored because templates trim and some tokenizers lower the case.
    words = " ".join(text_of(prompt).lower().split())
    return int.from_bytes(hashlib.sha256(words.encode()).digest()[:8])


def split(items: Sequence[T], share: float) -> tuple[list[T], list[T]]:
    """The items to train on and those held out, each in their first order."""
    sides: tuple[list[T], list[T]] = ([], [])
    for item in items:
        sides[is_held_out(_prompt_of(item), share)].append(item)
    return sides


def _prompt_of(item: object) -> Content:
    match item:
        case Prompt():
            return item.origin or item.content
        case Demonstration():
            return last_prompt(item)
        case Comparison():
            return _prompt_of(item.prompt) or _implicit_prompt(item.answers)
        case EncodedPrompt():
            return _prompt_of(item.prompt)
        case EncodedComparison():
            return _prompt_of(item.comparison)
        case Transcript(origin=Demonstration() as origin):
            return last_prompt(origin)
    raise TypeError(f"{type(item).__name__} has no prompt to split by")


def _implicit_prompt(answers: Sequence[Content]) -> str:
    """The sentences that both texts begin with. A few shared words are chance, and name no prompt."""
    sentences = _SENTENCES.match(shared_opening(answers))
    return sentences[0] if sentences and len(sentences[0].split()) >= 3 else min(map(text_of, answers))
