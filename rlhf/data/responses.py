"""Sampled ids become the text of a reply, with its reasoning and its tool calls apart."""

import copy
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from rlhf.data.examples import Message
from rlhf.data.template import Template, split_defaults
from rlhf.data.tokens import Tokens
from rlhf.data.tool_calls import read_turn
from rlhf.data.turns import REASONING_KEYS, split_reasoning
from rlhf.data.values import map_text, parse_text


class MalformedCall(Exception):
    """A reply opened a tool call that cannot be read."""


class Responses:
    """Most models reason between `<think>` tags, which are text. Others, such as gpt-oss, mark a channel with special
    tokens. Decoding would drop those and run the channels together, so `parse_response` reads such replies.
    """

    def __init__(self, tokens: Tokens, template: Template, stop_ids: frozenset[int], *, chat: bool) -> None:
        self._tokens, self._template, self._stop_ids, self._chat = tokens, template, stop_ids, chat
        added = tokens.tokenizer.added_tokens_decoder
        self._special = {token: each.content for token, each in added.items() if each.special}

    def text(self, ids: Sequence[int]) -> str:
        ids = self._until_stop(ids)
        if parsed := self._by_channel(ids, ()):
            return parsed[1]
        text = self._tokens.decode(ids, special=False)
        return text.removeprefix(self._template.reply_lead) if self._chat else text

    def message(self, ids: Sequence[int], prompt: Sequence[int]) -> Message:
        parts = self._by_channel(self._until_stop(ids), prompt)
        return _message(*parts or self._by_tags(self.text(ids), self._tokens.decode(prompt[-8:])))

    def with_calls(self, ids: Sequence[int], template: Template, tools: list[Any] | None) -> Message | None:
        """The reply as a message with `tool_calls`, or None if it has none. Special tokens may mark them."""
        try:
            if template.renders_tools and self._response_template:
                parse = self._tokens.tokenizer.parse_response
                parsed = parse(list(ids), self._response_template, prefix=template.cue, tools=tools)
                thought, answer = self._parts(parsed, ids)
            else:  # the form of `tool_calls.py`, which many templates of their own have too
                thought, answer = self._by_tags(self._tokens.decode(self._until_stop(ids)), template.cue)
                answer = self._parts(parsed := read_turn(answer), ids)[1]
            calls = [_checked(call) for call in parsed.get("tool_calls") or ()]
        except (ValueError, TypeError, RecursionError) as error:
            raise MalformedCall from error
        return _message(thought, answer.strip()) | {"tool_calls": calls} if calls else None

    def _until_stop(self, ids: Sequence[int]) -> Sequence[int]:
        return ids[: next((index for index, token in enumerate(ids) if token in self._stop_ids), len(ids))]

    def _by_tags(self, text: str, before: str) -> tuple[str, str]:
        opened = before.rstrip().endswith("<think>") or text.lstrip().startswith("<think>")
        if opened and "</think>" not in text:  # cut off before any answer
            text += "</think>"
        return split_reasoning({"content": text}) if opened else ("", text)

    def _by_channel(self, ids: Sequence[int], prompt: Sequence[int]) -> tuple[str, str] | None:
        if self._special.keys().isdisjoint(ids) or not self._channels:
            return None
        try:
            parsed = self._tokens.tokenizer.parse_response(
                list(ids), self._channels, prefix=list(prompt) or self._template.cue
            )
        except (ValueError, TypeError):  # a malformed tool call
            return None
        return self._parts(parsed, ids)

    def _parts(self, parsed: Message, ids: Sequence[int]) -> tuple[str, str]:
        """The reasoning and the answer, without special tokens."""
        thought, answer = "".join(parsed.get(key) or "" for key in REASONING_KEYS), parsed.get("content") or ""
        for name in {self._special[token] for token in ids if token in self._special}:
            thought, answer = thought.replace(name, ""), answer.replace(name, "")
        return thought, answer

    @cached_property
    def _channels(self) -> dict[str, Any] | None:
        """The response template, if a special token marks its reasoning."""
        fields = (self._response_template or {}).get("fields", {})
        marks = str([fields.get(key) for key in REASONING_KEYS]).replace("\\", "")
        return self._response_template if any(name in marks for name in self._special.values()) else None

    @cached_property
    def _response_template(self) -> dict[str, Any] | None:
        """The model's own, or TRL's for its chat template."""
        tokenizer = copy.copy(self._tokens.tokenizer)
        if tokenizer.chat_template and not tokenizer.response_template:
            from trl.chat_template_utils import add_response_schema

            if isinstance(tokenizer.chat_template, str):  # TRL knows a template by its exact text
                tokenizer.chat_template = split_defaults(tokenizer.chat_template)[1]
            with suppress(ValueError):
                add_response_schema(tokenizer)
        return tokenizer.response_template


def _message(thought: str, answer: str) -> Message:
    return {"role": "assistant", "content": answer} | ({"reasoning_content": thought} if thought else {})


def _checked(call: Any) -> dict[str, Any]:
    match call:
        case {"function": {"name": str(name)} as function} if isinstance(function.get("arguments") or {}, dict):
            plain = {"name": name, "arguments": function.get("arguments") or {}}
            return {"type": "function", "function": map_text(plain, parse_text)}
    raise ValueError("a tool call needs a name, and an object of arguments")
