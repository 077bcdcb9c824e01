"""The dialects that conversations are written in. What cannot be read raises ValueError."""

import json
import re
from collections.abc import Collection
from typing import Any

from rlhf.data.examples import Content, Message
from rlhf.data.values import BAD_LABELS, GOOD_LABELS, is_empty, map_text, parse_label, parse_nested, parse_text

_CALLS = ("function_call", "tool_call")  # roles whose content is a call
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "chatbot", *_CALLS), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "function_response", "tool_response", "ipython"), "tool"),
}
_PLAIN = {"role", "content"}
_FLAGS = ("weight", "loss", "loss_weight", "loss_mask", "loss_scale", "train", "training", "trainable", "masked")
_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant): ?")
_SPELLED = re.compile(
    rf"""\s*+(?=.*?["'](content|value)["']\s*:)
    (\[\s*\{{.*?["'](role|from)["']\s*: | \{{.*?["'](role|from)["']\s*:\s*["']({"|".join(_ROLES)})["'])""",
    re.IGNORECASE | re.DOTALL | re.VERBOSE,
)


class MessageReader:
    """Reads OpenAI and ShareGPT messages, and notes the fields that it makes no use of."""

    def __init__(self, ignored: Collection[str] = ()) -> None:
        self._ignored = ignored
        self.unused: set[str] = set()
        self.unused_in_replies: dict[str, list[Any]] = {}

    def content(self, value: Any) -> Content:
        if isinstance(value, dict) and "messages" in value:
            self.note({key: part for key, part in value.items() if key not in ("messages", "tools")})
            value = value["messages"]
        if isinstance(value, list | dict):
            return [self._turn(turn) for turn in (value if isinstance(value, list) else [value])]
        text = parse_text(value)
        return parse_transcript(text) or text

    def _turn(self, value: Any) -> Message:
        if not isinstance(value, dict):
            raise ValueError(f"expected a message with a role and content, found {value!r:.60}")
        if value.keys() == _PLAIN and value["role"] in ("user", "assistant") and isinstance(value["content"], str):
            return {"role": _ROLES[value["role"]], "content": parse_text(value["content"])}
        fields = {key.strip().lower(): item for key, item in value.items()}
        ignored = {key: fields.pop(key) for key in self._ignored if key in fields}
        has_content = fields.keys() & {"content", "value", "tool_calls", "function_call"}
        speaker = str(_take(fields, "role", "from")).strip().lower()
        if speaker not in _ROLES:
            raise ValueError(f"expected the role system, user, assistant or tool in {value!r:.80}")
        if not has_content:
            raise ValueError(f"expected content in the message {value!r:.60}")
        role = _ROLES[speaker]
        content, calls = _take(fields, "content", "value"), _take(fields, "tool_calls", "function_call")
        if speaker in _CALLS:
            content, calls = "", content
        elif role == "tool" and isinstance(content, dict):
            content = json.dumps(map_text(content, parse_text), ensure_ascii=False, default=str)
        turn: Message = {"role": role}
        turn |= self._parts(content, role) if isinstance(content, list) else {"content": parse_text(content)}
        if calls:
            turn["tool_calls"] = [_parse_call(call) for call in parse_functions(calls)]
        for key, parse in (("tools", parse_functions), ("chat_template_kwargs", parse_template_kwargs)):
            if given := fields.pop(key, None):
                turn[key] = parse(given)
        for key, *aliases in (("name",), ("tool_call_id",), ("reasoning_content", "reasoning"), ("thinking",)):
            if (given := _take(fields, key, *aliases)) is not None:
                turn[key] = map_text(given, parse_text)
        if fields.get("weight") is not None:
            turn["weight"] = fields["weight"]
        flags = {key: fields.pop(key) for key in _FLAGS if key in fields and role == "assistant"}
        if False in {_is_trained(key, flag) for key, flag in flags.items() if not is_empty(flag)}:
            turn["weight"] = turn["weight"] if turn.get("weight") == 0 else 0
        self.note(fields | ignored, role)
        return turn

    def _parts(self, parts: list[Any], role: str) -> Message:
        texts = {"content": ""}
        for part in parts:
            fields = dict(part) if isinstance(part, dict) else {"type": "text", "text": part}
            kind = fields.pop("type", "text")
            if kind not in ("text", "input_text", "output_text", "thinking", "reasoning"):
                raise ValueError(f"only text is supported, but a message has a part of the type {kind!r:.30}")
            if not fields.keys() & {"text", "value", "content", kind}:
                raise ValueError(f"expected text in the part {part!r:.60}")
            key = "content" if kind.endswith("text") else "reasoning_content"
            texts[key] = texts.get(key, "") + parse_text(_take(fields, "text", "value", "content", kind))
            self.note(fields, role)
        return texts

    def note(self, fields: dict[str, Any], role: str = "") -> None:
        for name, value in fields.items():
            if not is_empty(value):
                self.unused.add(name)
                if role == "assistant":
                    self.unused_in_replies.setdefault(name, []).append(value)


def _take(fields: dict[str, Any], *names: str) -> Any:
    """Removes and returns the first of these fields that has a value."""
    return next((fields.pop(name) for name in names if fields.get(name) is not None), None)


def _is_trained(key: str, flag: Any) -> bool:
    label = parse_label(flag)
    if label not in GOOD_LABELS + BAD_LABELS:
        raise ValueError(f"a message has {key} {flag!r:.20}, but a turn is trained (1) or not (0). Or map unused={key}")
    return (label in GOOD_LABELS) != (key == "masked")


def spells_messages(value: Any) -> bool:
    """Whether this is a message, or a list of them, written out as text."""
    return isinstance(value, str) and value.lstrip().startswith(("[", "{")) and bool(_SPELLED.match(value))


def parse_template_kwargs(value: Any) -> dict[str, Any]:
    if not isinstance(kwargs := parse_nested(value), dict):
        raise ValueError(f'expected an object such as {{"enable_thinking": false}}, found {value!r:.60}')
    return map_text(kwargs, parse_text)


def parse_functions(value: Any) -> list[dict[str, Any]]:
    """Tool definitions or calls, in the form that chat templates expect."""
    value = map_text(parse_nested(value), parse_text)
    functions = []
    for item in value if isinstance(value, list) else [value]:
        function = item.get("function", item) if isinstance(item, dict) else None
        if not isinstance(function, dict) or "name" not in function:
            raise ValueError(f"expected a function with a name, found {item!r:.60}")
        functions.append(item if "function" in item else {"type": "function", "function": item})
    return functions


def _parse_call(call: dict[str, Any]) -> dict[str, Any]:
    """Llama, LangChain and Anthropic each have another name for the arguments."""
    function = dict(call["function"])
    given = _take(function, "arguments", "parameters", "args", "input")
    return call | {"function": function | {"arguments": map_text(parse_nested(given or {}), parse_text)}}


def parse_transcript(text: str) -> list[Message] | None:
    """The turns of an HH-RLHF transcript, or None for any other text."""
    start = _SPEAKER.match(text)
    if not start or start[1] != "Human" or "\n\nAssistant:" not in text:
        return None
    turns: list[Message] = []
    parts = _SPEAKER.split(text)
    for speaker, content in zip(parts[1::2], parts[2::2], strict=True):
        role = _ROLES[speaker.lower()]
        if turns and turns[-1]["role"] == role:  # the speaker wrote the label as part of their turn
            turns[-1]["content"] += f"\n\n{speaker}: {content}"
        else:
            turns.append({"role": role, "content": content})
    return turns
