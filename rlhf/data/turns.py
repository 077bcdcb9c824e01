"""Conversations: the dialects that they are written in, and where they divide into prompt and reply.

A conversation's tool definitions travel under the key `tools` of its first turn.
"""

import json
import re
from collections.abc import Sequence
from typing import Any

from rlhf.data.examples import Content, Demonstration, Message, shared_length

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "function_response", "ipython"), "tool"),
}
_EXTRAS = ("name", "tool_call_id", "reasoning_content", "thinking", "weight")
_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant): ?")


def parse_text(value: Any) -> str:
    """Text from a value that a file may have typed as something else. Raises ValueError."""
    if isinstance(value, str):
        if not value.isascii():
            value.encode()  # half an emoji, which JSON allows, would crash the tokenizer much later
        return value
    if value is None or value != value:  # pandas writes NaN for an empty cell
        return ""
    if isinstance(value, list | dict | bytes):
        raise ValueError(f"expected text, found {value!r:.60}")
    return str(value)


def parse_turn(value: Any) -> Message:
    """One OpenAI or ShareGPT message. Raises ValueError."""
    if not isinstance(value, dict):
        raise ValueError(f"expected a message with a role and content, found {value!r:.60}")
    value = {key.strip().lower(): item for key, item in value.items()}
    speaker = str(value.get("role") or value.get("from")).strip().lower()
    if speaker not in _ROLES:
        raise ValueError(f"expected the role system, user, assistant or tool in {value!r:.80}")
    if not value.keys() & {"content", "value", "tool_calls"}:
        raise ValueError(f"expected content in the message {value!r:.60}")
    content, calls = value.get("content", value.get("value")), value.get("tool_calls")
    if isinstance(content, list):
        if not all(isinstance(part, dict) and part.get("type") == "text" for part in content):
            raise ValueError("only text is supported, but a message has a part of another type")
        content = "".join(parse_text(part.get("text")) for part in content)
    if speaker == "function_call":
        content, calls = "", content
    turn: Message = {"role": _ROLES[speaker], "content": parse_text(content)}
    if calls:
        turn["tool_calls"] = [_parse_call(call) for call in parse_functions(calls)]
    if value.get("tools"):
        turn["tools"] = parse_functions(value["tools"])
    return turn | {key: value[key] for key in _EXTRAS if value.get(key) is not None}


def parse_functions(value: Any) -> list[dict[str, Any]]:
    """Tool definitions or calls, in the form that chat templates expect. Raises ValueError."""
    value = json.loads(value) if isinstance(value, str) else value
    functions = []
    for item in value if isinstance(value, list) else [value]:
        function = item.get("function", item) if isinstance(item, dict) else None
        if not isinstance(function, dict) or "name" not in function:
            raise ValueError(f"expected a function with a name, found {item!r:.60}")
        functions.append(item if "function" in item else {"type": "function", "function": item})
    return functions


def _parse_call(call: dict[str, Any]) -> dict[str, Any]:
    arguments = call["function"].get("arguments") or {}
    arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    return call | {"function": call["function"] | {"arguments": arguments}}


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


def as_turns(content: Content, role: str) -> list[Message]:
    return [{"role": role, "content": content}] if isinstance(content, str) else content


def as_reply(content: Content) -> Content:
    """A single plain turn becomes its text, so that a reply has one form whatever the layout."""
    if isinstance(content, list) and len(content) == 1 and content[0].keys() == {"role", "content"}:
        return content[0]["content"]
    return content


def is_blank(content: Content) -> bool:
    if isinstance(content, str):
        return not content or content.isspace()
    return all(is_blank(turn["content"]) and "tool_calls" not in turn for turn in content)


def text_of(content: Content) -> str:
    return content if isinstance(content, str) else "\n".join(turn["content"] for turn in content)


def reply_positions(turns: list[Message]) -> list[int]:
    return [index for index, turn in enumerate(turns) if turn["role"] == "assistant"]


def last_prompt(demonstration: Demonstration) -> Content:
    """All that comes before the last reply. Plain text has no parts, so it is its own prompt."""
    prompt, reply = demonstration.prompt.content, demonstration.reply
    if isinstance(reply, str):
        return prompt or reply
    return as_turns(prompt, "user") + reply[: max(reply_positions(reply), default=0)]


def shared_opening(texts: Sequence[Content]) -> str:
    """The whole words that all texts begin with. The space after them belongs to what follows."""
    strings = [text_of(text) for text in texts]
    end = shared_length(min(strings), max(strings))
    while end and not all(text[end : end + 1].isspace() for text in strings):
        end -= 1
    return strings[0][:end].rstrip()


def shortenings(prompt: Content) -> list[int]:
    """The turns at which the history may begin, from the longest history to the shortest."""
    if isinstance(prompt, str):
        return [0]
    return [0, *[index for index, turn in enumerate(prompt) if turn["role"] == "user"][1:]]


def shorten(prompt: Content, start: int) -> Content:
    """The prompt from turn `start` on, still with its system prompt and tools."""
    if isinstance(prompt, str) or start == 0:
        return prompt
    kept = [turn for turn in prompt[:start] if turn["role"] == "system"] + prompt[start:]
    return [kept[0] | {"tools": prompt[0]["tools"]}, *kept[1:]] if "tools" in prompt[0] else kept


def without_first_characters(turns: list[Message], count: int) -> list[Message]:
    kept = []
    for turn in turns:
        kept.append(turn | {"content": turn["content"][count:]})
        count = max(0, count - len(turn["content"]))
    return kept
