"""Tools for a chat template that renders none: their definitions, calls and results are written into the turns."""

import json
import re
from typing import Any

from rlhf.data.examples import Message

CALL = "<tool_call>"
_HOW_TO_CALL = f'To call one, write {CALL}{{"name": ..., "arguments": {{...}}}}</tool_call>'
_CALL_START, _CALL_END = re.compile(rf"\s*{CALL}\s*"), re.compile(r"\s*</tool_call>")


def list_tools(tools: list[Any]) -> str:
    return "\n".join(["You can call these tools:", *(_json(tool["function"]) for tool in tools), _HOW_TO_CALL])


def write_turn(turn: Message) -> Message:
    """A plain turn. A tool's result becomes the user's."""
    if turn["role"] == "tool":
        return {"role": "user", "content": f"<tool_response>{turn['content']}</tool_response>"}
    functions = (call["function"] for call in turn.get("tool_calls", []))
    calls = [f"{CALL}{_json({'name': each['name'], 'arguments': each['arguments']})}</tool_call>" for each in functions]
    return {"role": turn["role"], "content": "\n".join(filter(None, [turn["content"], *calls]))}


def read_turn(text: str) -> Message:
    """The inverse for a reply. Raises ValueError for a call that is malformed."""
    content, calls, at = "", [], 0
    while start := _CALL_START.search(text, at):
        function, end = json.JSONDecoder().raw_decode(text, start.end())  # an argument may hold the closing tag
        if not (closing := _CALL_END.match(text, end)):
            raise ValueError("a tool call is not closed")
        calls += [{"function": each} for each in (function if isinstance(function, list) else [function])]
        content, at = content + text[at : start.start()], closing.end()
    return {"content": content + text[at:], "tool_calls": calls}


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
