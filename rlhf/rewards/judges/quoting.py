"""Sets prompts and completions into a rubric, between tags that they cannot forge."""

import json
import re
import unicodedata
from collections.abc import Mapping
from itertools import dropwhile, islice
from typing import Any

from rlhf.data.examples import Message
from rlhf.data.tokens import BREAK
from rlhf.rewards.judges.rubric import QUOTED, Rubric

Case = Mapping[str, Any]
"""What a judge is to grade: a value for each placeholder of its rubric."""

_OUR_TAG = re.compile(rf"({'|'.join(QUOTED)}|system|user|assistant|tool|call)(?!\w)", re.IGNORECASE)
_ANGLE = re.compile("[<＜﹤‹〈⟨]")
_BEFORE_A_NAME, _NAME_CHARACTERS = re.compile(r"[\s/\\]"), 16
# An endpoint's tokenizer is unknown, so these are the forms that the common model families give their control tokens.
_CONTROL_TOKEN = re.compile(
    r"<(?=[|｜]|\w+\|>|/?(s|bos|eos|pad|unk|sop|think|SYS|(start|end)_of_\w+|tool_\w+|seed:\w+|SPECIAL_\d+)>)"
    r"|\[(?=/?(INST|SYSTEM_PROMPT|THINK|AVAILABLE_TOOLS|TOOL_\w+|gMASK)\])"
)
_CUT = " [...] "


def question(rubric: Rubric, case: Case, limit: int | None = None) -> str:
    """The rubric with the case in it. A text of more than `limit` characters loses its middle."""

    def quoted(text: str) -> str:
        if limit is not None and len(text) > limit + len(_CUT):
            text = text[: limit // 2] + _CUT + text[len(text) - (limit + 1) // 2 :]
        return _inert(text)

    def message(turn: Message) -> str:
        calls = [_tagged("call", quoted(_as_text(call.get("function", call)))) for call in turn.get("tool_calls") or ()]
        return _tagged(turn["role"], "\n".join(filter(None, [quoted(turn.get("content") or ""), *calls])))

    def value_of(name: str) -> str:
        value = case[name]
        if name not in QUOTED:
            return quoted(_as_text(value))
        if isinstance(value, str):
            return _tagged(name, quoted(value))
        is_plain = len(value) == 1 and not value[0].get("tool_calls")
        return _tagged(name, quoted(value[0]["content"]) if is_plain else "\n".join(map(message, value)))

    return rubric.filled(value_of)


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _tagged(name: str, text: str) -> str:
    return f"<{name}>\n{text}\n</{name}>"


def _inert(text: str) -> str:
    """Whatever looks like one of our tags is escaped, and a space breaks each control token. All else is kept."""
    text = text.replace(BREAK, "").encode(errors="replace").decode()

    def escaped(angle: re.Match[str]) -> str:
        after = (each for at in range(angle.end(), len(text)) for each in unicodedata.normalize("NFKC", text[at]))
        visible = (each for each in after if unicodedata.category(each) not in ("Cf", "Cc", "Mn"))
        name = "".join(islice(dropwhile(_BEFORE_A_NAME.match, visible), _NAME_CHARACTERS))
        return "&lt;" if _OUR_TAG.match(name) else angle[0]

    return _CONTROL_TOKEN.sub(r"\g<0> ", _ANGLE.sub(escaped, text))
