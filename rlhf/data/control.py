"""Control tokens in a user's data: typed into a message they are text, and in a rendered conversation they are not."""

import re
from collections.abc import Iterable
from functools import partial

from rlhf.data.examples import Message
from rlhf.data.template import Template, template_text
from rlhf.data.tokens import BREAK, Tokens
from rlhf.data.values import map_text

_NAMED = ("bos", "eos", "pad", "sep", "cls")


class ControlTokens:
    """The tokens that open and close a model's turns. Tags that a reply is meant to hold, as `<think>`, are not."""

    def __init__(self, tokens: Tokens, template: Template, stop_ids: frozenset[int]) -> None:
        tokenizer, source = tokens.tokenizer, template_text(tokens.tokenizer)
        named = (getattr(tokenizer, f"{name}_token_id") for name in _NAMED)
        ids = tokens.added.intersection([*sum(tokens.encode(template.samples), ()), *template.control_ids, *named])
        stops = {tokens.spell([token]) for token in stop_ids & tokens.added}
        turns = stops | {tokens.spell([token]) for token in ids} - {"<think>", "</think>"}
        special = {each.content for each in tokenizer.added_tokens_decoder.values() if each.special}
        tools = {name for name in special if name in source} - {"<think>", "</think>"}
        self._in_target, self._in_reply, self._in_prompt = _any(turns - stops), _any(turns), _any(turns | tools)
        self._stops, self._header = tuple(filter(str.strip, stops)), template.header

        bos = tokenizer.bos_token or ""
        words = (text.removeprefix(bos).partition("probe-")[0].split()[:1] for text in template.samples)
        firsts = ((self._in_reply.match(word) or [word])[0] for first in words for word in first)
        # A template that opens with a word, such as "User:", cannot be told from ordinary text.
        self._openings = tuple(text for text in (bos, *firsts) if source and text and not text[0].isalnum())

    def is_rendered(self, text: str) -> bool:
        """Whether the text has been through the template already."""
        if not text.lstrip().startswith(self._openings):
            return False
        return bool(self._header and self._header in text) or text.rstrip().endswith(self._stops)

    def without_stop(self, reply: str) -> str:
        """The reply without the stop tokens that were typed at its end."""
        while (trimmed := reply.rstrip()).endswith(self._stops):
            reply = min((trimmed.removesuffix(stop) for stop in self._stops), key=len)
        return reply

    def as_text(self, turn: Message) -> Message:
        """A turn that the model reads, which can then neither end itself nor open another."""
        if turn["role"] != "assistant":  # a system prompt may show the model its tags for tools
            return _broken(self._in_reply if turn["role"] == "system" else self._in_prompt, turn)
        return _broken(self._in_reply, turn | {"content": self.without_stop(turn["content"])})

    def as_target(self, turn: Message) -> Message:
        """A turn that the model is to write. A stop token in it stays one, so that the row is dropped."""
        return _broken(self._in_target, turn | {"content": self.without_stop(turn["content"])})


def _any(names: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted((name for name in names if len(name.strip()) > 1), key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


def _broken(tokens: re.Pattern[str], turn: Message) -> Message:
    if len(turn) == 2 and not tokens.search(turn["content"]):
        return turn
    return map_text(turn, partial(tokens.sub, lambda found: found[0][0] + BREAK + found[0][1:]))
