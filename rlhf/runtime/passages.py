"""A prompt or a completion as a reader sees it: a passage for each message, tool call and result."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

COUNTS = {"turns": "turns", "tool_calls": "tool calls", "tool_errors": "tool errors", "tool_timeouts": "time-outs"}
"""What is counted of an episode with several turns: the names in the logs, and in words."""


@dataclass(frozen=True)
class Passage:
    role: str  # a message's, or "call", or "reasoning"; empty for raw text
    text: str
    tool: str = ""

    @property
    def label(self) -> str:
        return {"call": f"calls {self.tool}", "tool": f"{self.tool or 'tool'} returns"}.get(self.role, self.role)


def passages(content: str | Sequence[Mapping[str, Any]]) -> list[Passage]:
    """From raw text, or from messages in OpenAI's form."""
    if isinstance(content, str):
        return [Passage("", content)]
    return [passage for message in content for passage in _passages(message)]


def excerpt(whole: Sequence[Passage], most: int) -> list[Passage]:
    """Both ends of a long episode, around a passage that counts the rest."""
    if (excess := len(whole) - most) <= 1:
        return list(whole)
    return [*whole[: most // 2], Passage("…", f"{excess:,} passages left out"), *whole[most // 2 + excess :]]


def abridge(text: str, limit: int) -> str:
    """Both ends are kept: a prompt's question and a completion's breakdown both tend to come last."""
    half = limit // 2
    cut = f"{text[:half]} [… {len(text) - 2 * half:,} characters left out …] {text[-half:]}"
    return min(text, cut, key=len)


def _passages(message: Mapping[str, Any]) -> Iterator[Passage]:
    calls = [call.get("function", call) for call in message.get("tool_calls") or ()]
    if reasoning := message.get("reasoning_content"):
        yield Passage("reasoning", _text(reasoning))
    if (content := _text(message.get("content"))) or not calls:
        yield Passage(_text(message.get("role")), content, _text(message.get("name")))
    for call in calls:
        yield Passage("call", _text(call.get("arguments")), _text(call.get("name")))


def _text(value: object) -> str:
    if value is None:
        return ""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
