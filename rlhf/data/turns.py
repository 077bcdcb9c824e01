"""Conversations, and where they divide into prompt, reasoning and reply."""

import re
from collections.abc import Sequence

from rlhf.data.examples import Content, Demonstration, Message, shared_length

CONVERSATION_KEYS = ("tools", "chat_template_kwargs")
"""What belongs to a whole conversation travels under these keys of its first turn."""
REASONING_KEYS = ("reasoning_content", "thinking")
_THOUGHT = re.compile(r"(?:\s*<think>|(?!.*<think>))(.*?)</think>\n*", re.DOTALL)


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


def split_reasoning(turn: Message) -> tuple[str, str]:
    """A reply's reasoning, from a field or else from `<think>` tags, and the rest of its text."""
    inline = _THOUGHT.match(turn["content"]) if "</think>" in turn["content"] else None
    given = [*(str(turn.get(key, "")) for key in REASONING_KEYS), inline[1].strip("\n") if inline else ""]
    return next(filter(str.strip, given), ""), turn["content"][inline.end() if inline else 0 :]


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
    return [kept[0] | {key: prompt[0][key] for key in CONVERSATION_KEYS if key in prompt[0]}, *kept[1:]]


def without_first_characters(turns: list[Message], count: int) -> list[Message]:
    kept = []
    for turn in turns:
        kept.append(turn | {"content": turn["content"][count:]})
        count = max(0, count - len(turn["content"]))
    return kept
