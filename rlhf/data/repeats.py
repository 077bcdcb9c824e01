"""Replies that begin by repeating their prompt, as in data that keeps whole texts beside it."""

import re
from dataclasses import replace

from rlhf.data.columns import Columns
from rlhf.data.examples import Demonstration, Example, Preference

UNDECIDED = (
    "most replies begin with their prompt. Set columns to repeat=keep to take the whole replies, "
    "or to repeat=cut to take what follows the prompt."
)
# Two characters of one word. Scripts from Thai onwards often have no spaces, so any place may end a word.
_IN_WORD = re.compile(r"[^\W\u0e00-\U0010ffff]['’]?[^\W\u0e00-\U0010ffff]")


def without_repeats(examples: list[Example], columns: Columns) -> tuple[list[Example | str], int]:
    """The examples as the mapping or else the whole file calls for, and how many of them were cut.

    One row cannot tell, since a reply to "Hello" may well begin with "Hello".
    """
    asked = columns.mapped.get("repeat")
    if asked not in (None, "cut", "keep"):
        raise columns.error(f"repeat in the column mapping is cut or keep, not {asked!r}.")
    if asked == "keep" or (not asked and columns.mapped.keys() & {"completion", "chosen"}):
        return list(examples), 0
    results = list(map(_without_repeat, examples))
    cut = sum(new is not old and not isinstance(new, str) for new, old in zip(results, examples, strict=True))
    return (results, cut) if asked or 2 * cut > len(examples) else (list(examples), 0)


def _without_repeat(example: Example) -> Example | str:
    if not (opening := _repeated(example)) or not isinstance(example, Preference | Demonstration):
        return example
    replies = {side: text[len(opening) :] for side, text in _replies(example).items()}
    if not all(map(str.strip, replies.values())):
        return "empty answer"
    return replace(example, prompt=replace(example.prompt, content=opening), **replies)  # type: ignore[arg-type]


def _replies(example: Example) -> dict[str, str]:
    sides = ("chosen", "rejected") if isinstance(example, Preference) else ("reply",)
    return {side: text if isinstance(text := getattr(example, side), str) else "" for side in sides}


def _repeated(example: Example) -> str:
    """The prompt, perhaps without its last spaces, if every reply begins with it."""
    if not isinstance(example, Preference | Demonstration) or not isinstance(prompt := example.prompt.content, str):
        return ""
    replies = _replies(example).values()
    return next((text for text in (prompt, prompt.rstrip()) if all(_opens(text, each) for each in replies)), "")


def _opens(prompt: str, reply: str) -> bool:
    return reply.startswith(prompt) and not _IN_WORD.match(reply, len(prompt) - 1)
