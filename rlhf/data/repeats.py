"""Replies that begin by repeating their prompt, as in data that keeps whole texts beside it."""

from dataclasses import replace

from rlhf.data.examples import Demonstration, Example, Preference


def mostly_repeat(examples: list[Example]) -> bool:
    """Asked of the whole file, since a single reply to "Hello" may well begin with "Hello"."""
    return 2 * sum(map(bool, map(_repeated, examples))) > len(examples)


def without_repeat(example: Example) -> Example | str:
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
    return next((text for text in (prompt, prompt.rstrip()) if all(each.startswith(text) for each in replies)), "")
