"""Keeping examples within a number of tokens, by forgetting whole turns and never part of one."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

from rlhf.data.examples import (
    Comparison,
    Content,
    EncodedComparison,
    Prompt,
    Transcript,
    Unusable,
)
from rlhf.data.turns import (
    shorten,
    shortenings,
)

T = TypeVar("T")
TOO_LONG = "too long"
Sides = Callable[[Content, Sequence[Content]], list[Transcript | str]]
"""Encodes each answer after a prompt, or gives the reason why it cannot."""


class TooLong(Unusable):
    """Over the limit even with the shortest history."""


def fit(
    prompt: Content, encode: Callable[[Content], T], length: Callable[[T], int], max_tokens: float
) -> tuple[Content, T]:
    """The longest history whose encoding fits, and that encoding."""
    if length(encoded := encode(prompt)) <= max_tokens:
        return prompt, encoded
    starts = shortenings(prompt)[1:]
    index = bisect_left(starts, True, key=lambda start: length(encode(shorten(prompt, start))) <= max_tokens)
    if index == len(starts):
        raise TooLong(TOO_LONG)
    kept = shorten(prompt, starts[index])
    return kept, encode(kept)


def fit_answers(comparison: Comparison, sides: Sides, max_tokens: int) -> tuple[Content, list[Transcript | str]]:
    """One history for all answers. An answer that fits after no history does not shorten the others'."""
    prompt, answers = comparison.prompt.content, comparison.answers

    def fitting(content: Content) -> list[Transcript | str]:
        encoded = sides(content, answers)
        return [side if isinstance(side, str) or len(side.ids) <= max_tokens else TOO_LONG for side in encoded]

    encoded, shortest = fitting(prompt), shortenings(prompt)[-1]
    if TOO_LONG not in encoded or not shortest:
        return prompt, encoded
    hopeless = fitting(shorten(prompt, shortest)).count(TOO_LONG)
    return fit(prompt, fitting, lambda encoded: encoded.count(TOO_LONG), hopeless)


def usable_pairs(
    comparison: Comparison, kept: Content, sides: list[Transcript | str], dropped: Counter[str]
) -> EncodedComparison | None:
    """What is left of a comparison. A side that could not be encoded is given as the reason why."""
    pairs = []
    transcripts: dict[int, Transcript] = {}
    for pair in comparison.pairs:
        chosen, rejected = sides[pair.chosen], sides[pair.rejected]
        if isinstance(chosen, str):
            dropped[chosen] += 1
        elif isinstance(rejected, str):
            dropped[rejected] += 1
        elif chosen.ids == rejected.ids:
            dropped["identical sides as tokens"] += 1
        else:
            pairs.append(pair)
            transcripts |= {pair.chosen: chosen, pair.rejected: rejected}
    if not pairs:
        return None
    usable, used = replace(comparison, prompt=as_kept(comparison.prompt, kept)).only(pairs)
    return EncodedComparison(usable, tuple(transcripts[side] for side in used))


def as_kept(prompt: Prompt, kept: Content) -> Prompt:
    return prompt if kept is prompt.content else replace(prompt, content=kept, origin=prompt.origin or prompt.content)
