"""Whether training saw a prompt, in any turn of a conversation and under any system prompt."""

import re
from collections.abc import Iterable, Sequence, Set
from itertools import accumulate
from typing import TypeVar

from rlhf import data
from rlhf.data.turns import shared_opening

T = TypeVar("T")

_WORDS_OF_A_QUESTION = 8  # a shorter last turn, such as "Go on", means nothing without those before it
_EVERY_OPENING, _LONGEST_OPENING = 12, 200  # words
# A user's turn in text that a chat template has already rendered.
_RENDERED_TURN = re.compile(
    r"(?:<[^<>\s]+>user(?:<[^<>\s]+>|\n)|<\W?user\W?>|\[INST\])(.*?)(?=<[^<>\s]+>|\[/INST\]|\Z)", re.I | re.S
)


def hashes_seen(items: Iterable[object]) -> set[int]:
    """Of each item's prompt, of each of the user's turns, and of those turns together up to each.

    Plain text has no prompt, so its openings count.
    """
    hashes = set()
    for item in items:
        turns = _user_turns(item)
        hashes |= {data.prompt_hash(item), *map(_hash, {*turns, *accumulate(turns, "{}\n{}".format), *_openings(item)})}
    return hashes


def was_seen(item: object, seen: Set[int]) -> bool:
    turns = _user_turns(item)
    texts = ["\n".join(turns), *(turn for turn in turns[1:][-1:] if len(turn.split()) >= _WORDS_OF_A_QUESTION)]
    return data.prompt_hash(item) in seen or any(_hash(text) in seen for text in texts if text)


def unseen(items: Sequence[T], seen: Set[int]) -> list[T]:
    return [item for item in items if not was_seen(item, seen)]


def _hash(text: str) -> int:
    return data.prompt_hash(data.Prompt(text))


def _user_turns(item: object) -> list[str]:
    match item:
        case data.Prompt():
            content = item.origin or item.content
            return _asked_in(content) or ([content] if content and isinstance(content, str) else [])
        case data.Demonstration():
            return _user_turns(item.prompt) + _asked_in(item.reply)
        case data.Comparison():
            # Pairs of whole texts serve as prompts by the words that both begin with.
            opening = _user_turns(item.prompt) or _user_turns(data.Prompt(shared_opening(item.answers)))
            return opening + [turn for answer in item.answers for turn in _asked_in(answer)]
        case data.EncodedPrompt():
            return _user_turns(item.prompt)
        case data.EncodedComparison():
            return _user_turns(item.comparison)
        case data.Transcript():
            return _user_turns(item.origin)
    raise TypeError(f"{type(item).__name__} has no prompt")


def _asked_in(content: data.Content) -> list[str]:
    if isinstance(content, str):
        return _RENDERED_TURN.findall(content)
    return [turn["content"] for turn in content if turn["role"] == "user"]


def _openings(item: object) -> list[str]:
    """The first few words one by one, and from there up to the end of each sentence."""
    item = item.origin if isinstance(item, data.Transcript) else item
    if not (isinstance(item, data.Demonstration) and isinstance(item.reply, str)) or item.prompt.content:
        return []
    words = item.reply.split(maxsplit=_LONGEST_OPENING)[:_LONGEST_OPENING]
    ends = (end for end, word in enumerate(words, 1) if end <= _EVERY_OPENING or word[-1] in ".?!:")
    return [" ".join(words[:end]) for end in ends]
