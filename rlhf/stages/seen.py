"""Whether training saw a prompt, in any turn of a conversation and under any system prompt."""

from collections.abc import Iterable, Sequence, Set
from itertools import accumulate
from typing import TypeVar

from rlhf import data
from rlhf.data.turns import shared_opening

T = TypeVar("T")

_WORDS_OF_A_QUESTION = 8  # a shorter last turn, such as "Go on", means nothing without those before it


def hashes_seen(items: Iterable[object]) -> set[int]:
    """Of each item's prompt, of each of the user's turns, and of those turns together up to each."""
    hashes = set()
    for item in items:
        turns = _user_turns(item)
        hashes |= {data.prompt_hash(item), *map(_hash, {*turns, *accumulate(turns, "{}\n{}".format)})}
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
            return [content] * bool(content) if isinstance(content, str) else _asked_in(content)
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
    return [] if isinstance(content, str) else [turn["content"] for turn in content if turn["role"] == "user"]
