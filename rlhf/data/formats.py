"""The ids of one prompt or reply, as raw text or as chat, before any limit on length."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Literal

from rlhf.data.examples import Content, Ids, Unusable
from rlhf.data.template import Template, borrow_template, built_in_template
from rlhf.data.tokens import Tokens
from rlhf.data.turns import as_reply, as_turns
from rlhf.errors import UserError

Format = Literal["auto", "chat", "raw"]
ScoredText = tuple[str, bool]
"""A text, and whether it is a template's render, which spells its own special tokens."""
_FORMAT_KEY = "rlhf_format"


class TextFormat:
    """How one model reads and writes text."""

    def __init__(self, tokenizer: Any, format: Format, stop_ids: Iterable[int], template: str | None) -> None:
        own = tokenizer.chat_template
        if template:
            borrow_template(tokenizer, str(template))
        elif format == "auto":
            format = tokenizer.init_kwargs.get(_FORMAT_KEY, "auto")
        self.tokens = Tokens(tokenizer)
        self._format = format
        self.strings_are_turns = format == "chat" or (format == "auto" and bool(tokenizer.chat_template))
        self._built_in = None if tokenizer.chat_template else built_in_template(self.tokens)
        self._used: set[Format] = set()  # what the model has read so far decides how it is saved

        eos = frozenset({tokenizer.eos_token_id} - {None})
        declared = frozenset(stop_ids) or eos
        self._template = Template(self.tokens, self._built_in, declared | eos)
        end = self._template.end_of_turn
        self.stop_ids = declared | eos | frozenset(() if end is None else (end,))
        self._eos: int | None = min(eos or declared, default=None)
        self.fresh_ids: Ids = ()
        if tokenizer.chat_template != own or (own and declared and end not in {*declared, None}):
            learned = declared | {tokenizer.bos_token_id}
            self.fresh_ids = tuple(token for token in self._template.control_ids if token not in learned)

    def is_chat(self, prompt: Content, reply: Content = "") -> bool:
        has_turns = isinstance(prompt, list) or isinstance(as_reply(reply), list)
        chat = has_turns or (bool(prompt) and self.strings_are_turns)
        if prompt:
            self._used.add("chat" if chat else "raw")
        return chat

    def prompt(self, prompt: Content) -> tuple[str, Ids]:
        """The text and the ids that the model continues."""
        if self.is_chat(prompt):
            text = self._template.render(as_turns(prompt, "user"), cue=True)
            return text, self.tokens.encode([text])[0]
        return str(prompt), self.tokens.opened(self.tokens.encode([str(prompt)])[0])

    def reply(self, before: str, reply: Content, *, chat: bool) -> Ids:
        """The ids of one reply after the text `before`, ending in exactly one stop token."""
        if self._eos is None:
            raise UserError("The tokenizer has no end-of-text token, so its model cannot learn to reply.")
        text = self._template.reply(as_turns(reply, "assistant")[0]) if chat else str(as_reply(reply))
        ids = self.tokens.continuation(before, text)
        stop = ids[-1] if ids and ids[-1] in self.stop_ids else self._eos
        while ids and ids[-1] in self.stop_ids:
            ids = ids[:-1]
        if not self.stop_ids.isdisjoint(ids):
            raise Unusable("stop token inside a reply")
        return (*ids, stop)

    def scored_texts(self, prompt: Content, replies: Sequence[Content]) -> list[ScoredText]:
        """What a reward model reads for each reply to the prompt."""
        chats = [self.is_chat(prompt, reply) for reply in replies]
        self._used.update("chat" if chat else "raw" for chat in chats)
        return [
            (self._template.render(as_turns(prompt, "user") + as_turns(reply, "assistant"), cue=False), True)
            if chat
            else (f"{prompt}{as_reply(reply)}", False)
            for reply, chat in zip(replies, chats, strict=True)
        ]

    def scored_ids(self, texts: Sequence[ScoredText]) -> list[Ids]:
        """The tokenizer spreads one call over all cores, so many texts at once go much faster."""
        return [
            ids if chat else (self.tokens.opened(ids) + self.tokens.closing or self.start)
            for ids, (_, chat) in zip(self.tokens.encode([text for text, _ in texts]), texts, strict=True)
        ]

    @property
    def start(self) -> Ids:
        """What stands in for no text at all, since a model needs one token to go on."""
        return self.tokens.opening or (self.tokens.tokenizer.bos_token_id or self._eos or 0,)

    def reply_text(self, ids: Sequence[int]) -> str:
        end = next((index for index, token in enumerate(ids) if token in self.stop_ids), len(ids))
        text = self.tokens.decode(ids[:end], special=False)
        return text.removeprefix(self._template.reply_lead) if self.strings_are_turns else text

    def save(self, folder: Path) -> None:
        self.tokens.tokenizer.save_pretrained(folder)
        # A reward model that learned from bare texts must not get them as chat later, nor the reverse.
        format = next(iter(self._used)) if self._format == "auto" and len(self._used) == 1 else self._format
        if self._built_in and (self.strings_are_turns or "chat" in self._used):
            (folder / "chat_template.jinja").write_text(self._built_in, encoding="utf-8")
            format = "raw" if format == "auto" else format
        path = folder / "tokenizer_config.json"
        config = json.loads(path.read_text(encoding="utf-8")) | {_FORMAT_KEY: format}
        path.write_text(json.dumps(config, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
