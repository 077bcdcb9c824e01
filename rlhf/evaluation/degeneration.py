"""Signs of degenerate text: a completion that repeats itself, and completions that ignore their prompts.

Text is compared in runs of characters, which needs no tokenizer, works in scripts without spaces,
and catches a flood of "!" as well as a looping phrase.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from rlhf.evaluation.estimates import Array, by_prompt

RUN = 16  # characters; at 10, ordinary answers repeat twice as much, and loops score little higher


def repetition(text: str) -> float:
    """The share of a completion's runs that already occurred in it."""
    runs = _runs(text)
    return 1 - len(set(runs)) / len(runs)


def diversity(texts: Sequence[Sequence[str]]) -> Array:
    """The share of runs that completions to two different prompts do not have in common, [prompts // 2].

    Each prompt is used once, which keeps the values independent. Its partner lies half the file away,
    since neighbours are often about the same thing.
    """

    def distance(first: str, second: str) -> float:
        ours, theirs = set(_runs(first)), set(_runs(second))
        return len(ours ^ theirs) / (len(ours) + len(theirs))

    half = len(texts) // 2
    if not half:
        return np.empty(0)
    return by_prompt(np.array([list(map(distance, texts[i], texts[i + half])) for i in range(half)]))


def duplicates(prompts: Sequence[str], texts: Sequence[Sequence[str]]) -> float:
    """The share of completions that the model also gave, word for word, to a different prompt."""
    completions = [(prompt, _plain(text)) for prompt, group in zip(prompts, texts, strict=True) for text in group]
    prompts_answered = Counter(text for _, text in set(completions))
    return sum(prompts_answered[text] > 1 for _, text in completions) / len(completions)


def _plain(text: str) -> str:
    # Indentation is not repetition, but a completion of nothing except white space is.
    return " ".join(text.casefold().split()) or text


def _runs(text: str) -> list[str]:
    text = _plain(text)
    return [text[start : start + RUN] for start in range(max(len(text) - RUN + 1, 1))]
