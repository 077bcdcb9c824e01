"""Conversations to text, through the model's chat template, a borrowed one or the built-in one."""

import datetime
import re
from collections.abc import Mapping
from functools import cached_property, lru_cache
from itertools import takewhile
from pathlib import Path
from typing import Any

from rlhf.data.examples import Ids, Message, Unusable, shared_length
from rlhf.data.tokens import Tokens
from rlhf.data.tool_calls import list_tools, write_turn
from rlhf.data.turns import CONVERSATION_KEYS, REASONING_KEYS, split_reasoning
from rlhf.errors import UserError

_BUILT_IN = """\
{{- OPENING -}}
{%- for message in messages -%}
    {{- ('' if loop.first else '\\n\\n') + message['role'] | capitalize + ':' -}}
    {{- ('' if message['content'].startswith(' ') else ' ') + message['content'] -}}
    {{- CLOSING if message['role'] == 'assistant' else '' -}}
{%- endfor -%}
{{- '\\n\\nAssistant:' if add_generation_prompt else '' -}}
"""
_CONTROL_TOKEN = re.compile(r"<[|｜][^\s<>'\"]+[|｜]>|<\|\w+>|<\w+\|>|<(?:start|end)_of_\w+>")
_EMPTY_THOUGHT = re.compile(r"\A\s*<think>\s*</think>\s*")
_CLOCK = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_DEFAULT = re.compile(r"\{%- set (\w+) = \1 if \1 is defined else .* %\}\n")
_SYSTEM: Message = {"role": "system", "content": "probe-system"}
_QUESTION: Message = {"role": "user", "content": "probe-question"}
_ANSWER: Message = {"role": "assistant", "content": "probe-answer"}


def built_in_template(tokens: Tokens) -> str:
    """A plain-text template that needs no new tokens. For an encoder, [CLS] and [SEP] stand in."""
    closing = tokens.spell(tokens.closing) or tokens.tokenizer.eos_token or ""
    opening = tokens.spell(tokens.opening)
    return _BUILT_IN.replace("OPENING", repr(opening)).replace("CLOSING", repr(closing))


def template_text(tokenizer: Any) -> str:
    """The source of the tokenizer's template, with that of its named variants such as `tool_use`."""
    template = tokenizer.chat_template
    return "\n".join(template.values()) if isinstance(template, dict) else template or ""


def with_defaults(source: str, kwargs: Mapping[str, Any]) -> str:
    """The template with a first line for each argument, so that whoever passes none gets these values."""
    lines, body = split_defaults(source)
    for name, value in kwargs.items():
        lines[name] = f"{{%- set {name} = {name} if {name} is defined else {value!r} %}}\n"
    return "".join(lines.values()) + body


def split_defaults(source: str) -> tuple[dict[str, str], str]:
    """The lines that `with_defaults` wrote, by argument, and the template as it was before."""
    lines = {}
    while line := _DEFAULT.match(source):
        lines[line[1]], source = line[0], source[line.end() :]
    return lines, source


def borrow_template(tokenizer: Any, source: str) -> None:
    """Give the tokenizer the template of a .jinja file or of another model, and its control tokens."""
    from transformers import AddedToken, AutoTokenizer

    try:
        if source.endswith((".jinja", ".j2")) or Path(source).is_file():
            template, responses = Path(source).read_text(encoding="utf-8-sig"), None
            names = dict.fromkeys(_CONTROL_TOKEN.findall(template))
            control = [AddedToken(name, special=True, normalized=False) for name in names]
        else:
            lender = AutoTokenizer.from_pretrained(source)
            lender.get_chat_template()  # raises if it has none
            template, responses, text = lender.chat_template, lender.response_template, template_text(lender)
            control = [token for token in lender.added_tokens_decoder.values() if token.content in text]
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot take a chat template from {source}: {error}") from None
    known = tokenizer.get_added_vocab()
    tokenizer.add_tokens([token for token in control if token.content not in known])
    tokenizer.chat_template, tokenizer.response_template = template, responses


class Template:
    """A chat template with one set of `chat_template_kwargs`, and what rendering a few probes shows about it.

    What a template would refuse or silently leave out (a system prompt, tools, a reply's reasoning) is written into
    the turns that it does render.
    """

    def __init__(
        self,
        tokens: Tokens,
        source: str | None,
        stop_ids: frozenset[int],
        kwargs: Mapping[str, Any],
        date: datetime.date,
    ) -> None:
        """With no `source`, the tokenizer's own template is used. Raises Unusable if it renders nothing."""
        self._tokens, self._source, self._stop_ids, self.kwargs, self._date = tokens, source, stop_ids, kwargs, date
        self._variants: dict[str, Template] = {}
        self.cue = self._apply([_QUESTION], None, cue=True)
        last = self._apply([_QUESTION, _ANSWER], None, cue=False)
        earlier = self._apply([_QUESTION, _ANSWER, _QUESTION], None, cue=True)
        if _QUESTION["content"] not in last or _ANSWER["content"] not in last:
            raise Unusable("the chat template leaves out the text of the messages")
        self.control_ids: Ids = tuple(sorted(tokens.added.intersection(sum(tokens.encode([last, earlier]), ()))))
        self.end_of_turn = self._find_end_of_turn(last, earlier)
        self._end = "" if self.end_of_turn is None else tokens.spell([self.end_of_turn])
        self._stops = tuple(tokens.spell([stop]) for stop in stop_ids & tokens.added)
        self.closes_thought = self.cue.rstrip().endswith("</think>")
        self.ending = last.partition(_ANSWER["content"])[2]
        """What follows the last reply of a finished conversation."""
        asking, answered = (text.partition(_QUESTION["content"])[2] for text in (self.cue, earlier))
        self.header = asking[: shared_length(asking, answered)].strip()
        """What stands between a question and its reply."""
        lead = self.reply(_ANSWER).partition(_ANSWER["content"])[0]
        self.reply_lead = lead if lead.isspace() else ""

    def variant(self, kwargs: Mapping[str, Any] | None) -> "Template":
        """The template with these arguments too."""
        if not kwargs:
            return self
        if (key := repr(kwargs)) not in self._variants:
            if len(self._variants) > 64:  # rows may each have their own, such as their documents
                self._variants.clear()
            self._variants[key] = Template(
                self._tokens, self._source, self._stop_ids, {**self.kwargs, **kwargs}, self._date
            )
        return self._variants[key]

    @cached_property
    def samples(self) -> list[str]:
        """Short conversations as they are rendered, with and without a system prompt."""
        return [self.render([*system, _QUESTION, _ANSWER], cue=False) for system in ([], [_SYSTEM])]

    def render(self, turns: list[Message], *, cue: bool) -> str:
        """The conversation as text; with `cue`, followed by the header that asks for a reply."""
        turns, tools = self._adapt(turns)
        return self._apply(turns, tools, cue=cue)

    def reply(self, turn: Message) -> str:
        """What the model writes after the cue to say `turn`, up to its stop token if the template has one."""
        thought, answer = split_reasoning(turn)
        if thought and self.closes_thought:
            raise Unusable("reasoning in a reply, with thinking turned off")
        inline = answer if self.closes_thought else turn["content"]  # an empty thought is not written twice
        if thought and thought not in inline.removesuffix(answer):
            inline = f"<think>\n{thought}\n</think>\n\n{answer}"
        turn = {key: value for key, value in turn.items() if key not in REASONING_KEYS} | {"content": inline}
        if thought and self._renders_reasoning:
            turn |= {"content": answer, "reasoning_content": thought}
        text = self._apply([_QUESTION, *self._adapt([turn])[0]], None, cue=False)
        if text.startswith(self.cue) and thought.strip() in text:
            text = text[len(self.cue) :]
            # Qwen 3 puts an empty thought before the last reply only. It is not part of the reply.
            text = text if _EMPTY_THOUGHT.match(inline) else _EMPTY_THOUGHT.sub("", text)
        elif "tool_calls" not in turn:
            text = self._after_cue(inline) + self._end
        elif thought.strip() in text:
            text = text[shared_length(text, self.cue) :]
        else:
            raise Unusable("the chat template leaves out the reasoning of a tool call")
        if self._end and self._end in text:
            return text[: text.rindex(self._end) + len(self._end)]
        return text.rstrip() if text.rstrip().endswith(self._stops) else text + self._end

    def _after_cue(self, content: str) -> str:
        """DeepSeek R1's cue opens a thought that its template never renders, so the reply must close it."""
        if not self.cue.rstrip().endswith("<think>"):
            return content
        return (
            content.lstrip().removeprefix("<think>").lstrip() if "</think>" in content else f"\n</think>\n\n{content}"
        )

    def _find_end_of_turn(self, last: str, earlier: str) -> int | None:
        """TRL's helper takes the last token rendered, which for Phi-3 ends the text and not the turn."""
        ends = self._tokens.encode([text.partition(_ANSWER["content"])[2] for text in (last, earlier)])
        final, middle = ([token for token in ids if self._is_control(token)] for ids in ends)
        shared = [a for a, _ in takewhile(lambda pair: pair[0] == pair[1], zip(final, middle, strict=False))]
        # Some templates always go on to the next header, which then ends the cue as well.
        header_follows = last.endswith(self.cue.partition(_QUESTION["content"])[2])
        candidates = final[:1] if header_follows else shared or final
        return next((token for token in candidates if token in self._stop_ids), candidates[-1] if final else None)

    def _is_control(self, token: int) -> bool:
        return token in self._tokens.added and not self._tokens.spell([token]).isspace()

    def _adapt(self, turns: list[Message]) -> tuple[list[Message], list[Any] | None]:
        tools = turns[0].get("tools")
        turns = [{key: value for key, value in turns[0].items() if key not in CONVERSATION_KEYS}, *turns[1:]]
        uses_tools = tools or any(turn["role"] == "tool" or "tool_calls" in turn for turn in turns)
        if uses_tools and not self.renders_tools:
            turns, tools = tools_as_text(turns, tools), None
        if turns[0]["role"] == "system" and not self._renders_system:
            turns = _merge_neighbours([turns[0] | {"role": "user"}, *turns[1:]])
        return turns, tools

    @cached_property
    def _renders_system(self) -> bool:
        # Asked of a finished conversation, in which Mistral's template forgets the system prompt.
        return self._shows([_SYSTEM, _QUESTION, _ANSWER], None, "system")

    @cached_property
    def _renders_reasoning(self) -> bool:
        return self._shows([_QUESTION, _ANSWER | {"reasoning_content": "probe-thought"}], None, "thought")

    @cached_property
    def renders_tools(self) -> bool:
        function = {"name": "probe", "description": "probe-tool", "parameters": {"properties": {}}}
        call = {"type": "function", "function": {"name": "probe", "arguments": {"x": "probe-call"}}}
        turns = [_QUESTION, _ANSWER | {"content": "", "tool_calls": [call]}]
        turns += [{"role": "tool", "content": "probe-result"}, _ANSWER]
        return self._shows(turns, [{"type": "function", "function": function}], "tool", "call", "result")

    def _shows(self, turns: list[Message], tools: list[Any] | None, *marks: str) -> bool:
        try:
            text = self._apply(turns, tools, cue=False)
        except Unusable:
            return False
        return all(f"probe-{mark}" in text for mark in marks)

    def _apply(self, turns: list[Message], tools: list[Any] | None, *, cue: bool) -> str:
        tokenizer = self._tokens.tokenizer
        try:
            source = _dated(tokenizer.get_chat_template(self._source, tools), self._date)
            return tokenizer.apply_chat_template(
                turns, tools=tools, chat_template=source, add_generation_prompt=cue, tokenize=False, **self.kwargs
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise Unusable(f"refused by the chat template: {error!s:.100}") from None


@lru_cache(maxsize=16)
def _dated(source: str, date: datetime.date) -> str:
    """The template with the date written in. transformers passes no function to a template, so not another clock."""
    return _CLOCK.sub(lambda call: repr(date.strftime(call[2])), source)


def tools_as_text(turns: list[Message], tools: list[Any] | None) -> list[Message]:
    plain = list(map(write_turn, turns))
    if tools:
        listing = {"role": "system", "content": list_tools(tools)}
        plain.insert(int(plain[0]["role"] == "system"), listing)
    return _merge_neighbours(plain)


def _merge_neighbours(turns: list[Message]) -> list[Message]:
    merged = turns[:1]
    for turn in turns[1:]:
        if turn["role"] == merged[-1]["role"] != "assistant":
            merged[-1] = merged[-1] | {"content": f"{merged[-1]['content']}\n\n{turn['content']}"}
        else:
            merged.append(turn)
    return merged
