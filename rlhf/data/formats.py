"""The ids of one prompt or reply, as raw text or as chat, before any limit on length."""

import datetime
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from rlhf.data.control import ControlTokens
from rlhf.data.examples import Content, Ids, Message, Unusable
from rlhf.data.responses import Responses
from rlhf.data.template import Template, borrow_template, built_in_template, template_text, with_defaults
from rlhf.data.tokens import Tokens
from rlhf.data.turns import as_reply, as_turns, split_reasoning, text_of
from rlhf.errors import UserError

Format = Literal["auto", "chat", "raw"]
ScoredText = tuple[str, bool]
"""A text, and whether it is a template's render, which spells its own special tokens."""
_FORMAT_KEY, _KWARGS_KEY = "rlhf_format", "rlhf_chat_template_kwargs"
_THINKING = ("enable_thinking", "thinking")  # the switch, as Qwen and as DeepSeek name it


class TextFormat:
    """How one model reads and writes text."""

    def __init__(
        self,
        tokenizer: Any,
        format: Format,
        stop_ids: Iterable[int],
        template: str | None,
        kwargs: Mapping[str, Any],
        date: datetime.date,
        scored_ending: str = "",
    ) -> None:
        """`scored_ending` follows a raw text that a reward model reads."""
        own = tokenizer.chat_template
        if template:
            borrow_template(tokenizer, str(template))
        elif format == "auto":
            format = tokenizer.init_kwargs.get(_FORMAT_KEY, "auto")
        for name in kwargs:
            if not re.search(rf"\b{re.escape(name)}\b", template_text(tokenizer)):
                raise UserError(f"chat_template_kwargs sets {name}, which the model's chat template does not read.")
        kwargs = {**({} if template else tokenizer.init_kwargs.get(_KWARGS_KEY, {})), **kwargs}
        self.tokens = Tokens(tokenizer)
        self._format, self._scored_ending = format, scored_ending
        self.strings_are_turns = format == "chat" or (format == "auto" and bool(tokenizer.chat_template))
        self._built_in = None if tokenizer.chat_template else built_in_template(self.tokens)
        self._used: set[Format] = set()  # what the model has read so far decides how it is saved

        eos = frozenset({tokenizer.eos_token_id} - {None})
        declared = frozenset(stop_ids) or eos
        try:
            self._template = Template(self.tokens, self._built_in, declared | eos, kwargs, date)
        except Unusable as reason:
            raise UserError(f"The chat template cannot render a question and its answer ({reason}).") from None
        end = self._template.end_of_turn
        self.stop_ids = declared | eos | frozenset(() if end is None else (end,))
        self._eos: int | None = min(eos or declared, default=None)
        self.fresh_ids: Ids = ()
        if tokenizer.chat_template != own or (own and declared and end not in {*declared, None}):
            learned = declared | {tokenizer.bos_token_id}
            self.fresh_ids = tuple(token for token in self._template.control_ids if token not in learned)
        self.control = ControlTokens(self.tokens, self._template, self.stop_ids)
        self.responses = Responses(self.tokens, self._template, self.stop_ids, chat=self.strings_are_turns)

    def is_chat(self, prompt: Content, reply: Content = "") -> bool:
        """Whether the template is to be applied. To a prompt that is rendered already, it is not."""
        has_turns = isinstance(prompt, list) or isinstance(as_reply(reply), list)
        chat = has_turns or (bool(prompt) and self.strings_are_turns)
        if prompt:
            self._used.add("chat" if chat else "raw")
        return has_turns or (chat and not self.control.is_rendered(str(prompt)))

    def template_for(self, prompt: Content, replies: Iterable[Content] = ()) -> Template:
        """With the row's arguments. If a reply reasons, thinking is on unless the user has turned it off."""
        template = self._template.variant(None if isinstance(prompt, str) else prompt[0].get("chat_template_kwargs"))
        if template.closes_thought and template.kwargs.keys().isdisjoint(_THINKING):
            turns = (turn for reply in replies for turn in as_turns(reply, "assistant"))
            if any(split_reasoning(turn)[0] for turn in turns):
                return template.variant(dict.fromkeys(_THINKING, True))
        return template

    def prompt(self, prompt: Content, template: Template | None = None) -> tuple[str, Ids]:
        """The text and the ids that the model continues."""
        if self.is_chat(prompt):
            text = self._render(as_turns(prompt, "user"), template or self.template_for(prompt), cue=True)
            return text, self.tokens.encode([text])[0]
        return str(prompt), self.tokens.opened(self.tokens.encode([str(prompt)])[0])

    def reply(self, before: str, reply: Content, template: Template | None) -> Ids:
        """The ids of one reply after the text `before`, ending in one stop token. With no template it is raw text."""
        if self._eos is None:
            raise UserError("The tokenizer has no end-of-text token, so its model cannot learn to reply.")
        whole, stop = False, self._eos
        if template:
            text = template.reply(self.control.as_target(as_turns(reply, "assistant")[0]))
        else:
            text = str(as_reply(reply))
            text = text.rstrip() if self.control.without_stop(text) != text else text
            if self.control.is_rendered(before + text):
                # Until the header of a reply has come, the text still has the prompt's turns to end.
                whole, stop = self._template.header not in before, self._template.end_of_turn or stop
        ids = self.tokens.continuation(before, text)
        stop = ids[-1] if ids and ids[-1] in self.stop_ids else stop
        while ids and ids[-1] in self.stop_ids:
            ids = ids[:-1]
        if not whole and not self.stop_ids.isdisjoint(ids):
            raise Unusable("stop token inside a reply")
        return (*ids, stop)

    def scored_texts(self, prompt: Content, replies: Sequence[Content]) -> list[ScoredText]:
        """What a reward model reads for each reply to the prompt."""
        return [self._scored_text(prompt, reply) for reply in replies]

    def _scored_text(self, prompt: Content, reply: Content) -> ScoredText:
        if self.is_chat(prompt, reply):
            self._used.add("chat")
            turns = as_turns(prompt, "user") + as_turns(reply, "assistant")
            return self._render(turns, self.template_for(prompt), cue=False), True
        prompt, reply = str(prompt), text_of(reply)
        body = self.control.without_stop(reply)
        rendered = self.strings_are_turns and self.control.is_rendered(prompt or reply)
        self._used.add("chat" if rendered else "raw")
        ending = self._template.ending if rendered else reply[len(body) :] or self._scored_ending
        if rendered and self._template.header not in prompt:  # the reply brings its own header
            *opening, body = (prompt + body).rpartition(self._template.header)
            prompt = "".join(opening)
        return prompt + self.control.as_text({"role": "assistant", "content": body})["content"] + ending, rendered

    def _render(self, turns: list[Message], template: Template, *, cue: bool) -> str:
        return template.render(list(map(self.control.as_text, turns)), cue=cue)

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

    def save(self, folder: Path) -> None:
        self.tokens.tokenizer.save_pretrained(folder)
        # A reward model that learned from bare texts must not get them as chat later, nor the reverse.
        format = next(iter(self._used)) if self._format == "auto" and len(self._used) == 1 else self._format
        if self._built_in and (self.strings_are_turns or "chat" in self._used):
            (folder / "chat_template.jinja").write_text(self._built_in, encoding="utf-8")
            format = "raw" if format == "auto" else format
        if self._template.kwargs:  # a server reads the template, and none of our keys
            for file in (*folder.glob("chat_template.jinja"), *folder.glob("additional_chat_templates/*.jinja")):
                file.write_text(
                    with_defaults(file.read_text(encoding="utf-8"), self._template.kwargs), encoding="utf-8"
                )
        path = folder / "tokenizer_config.json"
        config = json.loads(path.read_text(encoding="utf-8")) | {_FORMAT_KEY: format}
        config.pop(_KWARGS_KEY, None)
        config |= {_KWARGS_KEY: self._template.kwargs} if self._template.kwargs else {}
        path.write_text(json.dumps(config, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
