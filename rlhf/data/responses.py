"""Sampled ids become the text of a reply, with its reasoning apart."""

import copy
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from rlhf.data.examples import Message
from rlhf.data.template import Template, split_defaults
from rlhf.data.tokens import Tokens
from rlhf.data.turns import REASONING_KEYS, split_reasoning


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
        thought, answer = self._by_channel(self._until_stop(ids), prompt) or self._by_tags(self.text(ids), prompt)
        return {"role": "assistant", "content": answer} | ({"reasoning_content": thought} if thought else {})

    def _until_stop(self, ids: Sequence[int]) -> Sequence[int]:
        return ids[: next((index for index, token in enumerate(ids) if token in self._stop_ids), len(ids))]

    def _by_tags(self, text: str, prompt: Sequence[int]) -> tuple[str, str]:
        opened = self._tokens.decode(prompt[-8:]).rstrip().endswith("<think>") or text.lstrip().startswith("<think>")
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
        thought, answer = "".join(parsed.get(key) or "" for key in REASONING_KEYS), parsed.get("content") or ""
        for name in {self._special[token] for token in ids if token in self._special}:
            thought, answer = thought.replace(name, ""), answer.replace(name, "")
        return thought, answer

    @cached_property
    def _channels(self) -> dict[str, Any] | None:
        """The model's response template, or TRL's for its chat template, if a special token marks its reasoning."""
        tokenizer = copy.copy(self._tokens.tokenizer)
        if tokenizer.chat_template and not tokenizer.response_template:
            from trl.chat_template_utils import add_response_schema

            if isinstance(tokenizer.chat_template, str):  # TRL knows a template by its exact text
                tokenizer.chat_template = split_defaults(tokenizer.chat_template)[1]
            with suppress(ValueError):
                add_response_schema(tokenizer)
        fields = (tokenizer.response_template or {}).get("fields", {})
        marks = str([fields.get(key) for key in REASONING_KEYS]).replace("\\", "")
        return tokenizer.response_template if any(name in marks for name in self._special.values()) else None
