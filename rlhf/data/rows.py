"""One row becomes one example: a preference, a demonstration or a prompt."""

from collections.abc import Callable
from typing import Any

from rlhf.data.columns import ANSWER_FIELDS, CONTEXT_FIELDS, Fields
from rlhf.data.examples import Content, Demonstration, Example, Message, Preference, Prompt, Unusable
from rlhf.data.messages import parse_functions, parse_template_kwargs
from rlhf.data.turns import as_reply, as_turns, is_blank, reply_positions, text_of
from rlhf.data.values import parse_list, parse_number, parse_text


def attempt(parse: Callable[..., Example], *arguments: Any) -> Example | str:
    try:
        return parse(*arguments)
    except Unusable as reason:
        return str(reason)


def _prompt(row: Fields) -> Content:
    """The prompt column with the columns that extend it. Empty only in data that has no prompts."""
    if "prompt" not in row.columns:
        return ""
    prompt = given = row.content("prompt")
    if isinstance(prompt, str):
        extension = row.read("input", parse_text) if row.has("input") else ""
        # Some data sets keep the parts beside the finished prompt. Alpaca's instruction never holds its input.
        if row.columns.names["prompt"] != "prompt" or extension not in prompt:
            prompt = "\n\n".join(filter(None, (prompt, extension)))
        # An instruction is addressed to someone, so it is a turn even for a model without a template.
        if row.columns.names["prompt"] == "instruction" or "system" in row.columns or row.has("history"):
            prompt = as_turns(prompt, "user")
    elif prompt and prompt[-1]["role"] == "assistant" and is_blank(prompt[-1:]):
        prompt = prompt[:-1]  # a transcript that ends with the cue "Assistant:"
    if not isinstance(given, str) and "input" in row.columns.mapped and row.has("input"):
        prompt = _extended(as_turns(prompt, "user"), row.read("input", parse_text))
    if is_blank(prompt):
        raise Unusable("empty prompt")
    if row.has("history"):
        return row.read("history", lambda value: _history(row, value)) + as_turns(prompt, "user")
    return prompt


def _extended(turns: list[Message], extension: str) -> list[Message]:
    """With the text at the end of the first user turn, unless the conversation holds it already."""
    first = next((turn for turn in turns if turn["role"] == "user" and extension not in text_of(turns)), None)
    return [turn | {"content": f"{turn['content']}\n\n{extension}"} if turn is first else turn for turn in turns]


def _history(row: Fields, value: Any) -> list[Message]:
    turns: list[Message] = []
    for item in parse_list(value):
        if isinstance(item, list) and len(item) == 2:
            turns += as_turns(parse_text(item[0]), "user") + as_turns(parse_text(item[1]), "assistant")
        elif isinstance(content := row.columns.messages.content(item), list):
            turns += content
        else:
            raise ValueError(f"expected messages or [prompt, reply] pairs, found {item!r:.60}")
    return turns


def _system(row: Fields, value: Any) -> list[Message]:
    return as_turns(row.columns.messages.content({"role": "system", "content": value}), "system")


def _finish(row: Fields, content: Content, *consumed: str) -> Prompt:
    """The prompt with the row's system prompt, tools and other columns."""
    if content and row.has("system") and as_turns(content, "user")[0]["role"] != "system":
        content = row.read("system", lambda value: _system(row, value)) + as_turns(content, "user")
    tools = row.read("tools", parse_functions) if row.has("tools") else None
    nested = row.row.values.get(row.columns.names.get("prompt", ""))
    if isinstance(nested, dict) and nested.get("tools"):  # OpenAI keeps them beside the messages
        tools = row.read("prompt", lambda value: parse_functions(value["tools"]))
    if content and tools:
        first, *rest = as_turns(content, "user")
        content = [first | {"tools": tools}, *rest]
    if content and "chat_template_kwargs" in row.columns.names:
        first, *rest = content = as_turns(content, "user")
        if row.has("chat_template_kwargs") and (kwargs := row.read("chat_template_kwargs", parse_template_kwargs)):
            content = [first | {"chat_template_kwargs": kwargs}, *rest]
    if content and is_blank(content):
        raise Unusable("empty prompt")
    if isinstance(content, list) and content[-1]["role"] == "assistant":
        raise Unusable("prompt ends with an assistant turn")
    return Prompt(content, row.others(*CONTEXT_FIELDS, *consumed))


def _separate(row: Fields, answers: list[Content]) -> tuple[Content, list[Content]]:
    """The prompt and the bare replies, whether or not the answers repeat the conversation."""
    prompt = _prompt(row)
    if any(is_blank(as_turns(answer, "assistant")[-1:]) for answer in answers):
        raise Unusable("empty answer")
    if all(isinstance(answer, str) for answer in answers):
        # After a transcript's cue, the space in "Assistant: Yes" is the label's and not the reply's.
        cued = isinstance(prompt, list) and row.read("prompt", _ends_with_cue)
        return prompt, [str(answer).removeprefix(" ") for answer in answers] if cued else answers
    sides = [as_turns(answer, "assistant") for answer in answers]
    if any(side[-1]["role"] != "assistant" for side in sides):
        raise Unusable("answer does not end with an assistant turn")
    context = as_turns(prompt, "user") if prompt else []
    if all(side[0]["role"] == "assistant" for side in sides):
        return context or "", [as_reply(side) for side in sides]
    # With no prompt of its own, a bare reply answers the other side's conversation.
    context = context or next(side[:-1] for side in sides if side[0]["role"] != "assistant")
    system = [turn for turn in context[:1] if turn["role"] == "system" and prompt]
    missing = {"assistant": context, "user": system}
    sides = [missing.get(side[0]["role"], []) + side for side in sides]
    for end in reversed(reply_positions(sides[0])):
        if end and all(side[:end] == sides[0][:end] and end in reply_positions(side) for side in sides):
            return sides[0][:end], [as_reply(side[end:]) for side in sides]
    raise Unusable("sides answer different prompts")


def _ends_with_cue(value: Any) -> bool:
    return isinstance(value, str) and value.endswith("\n\nAssistant:")


def preference(row: Fields, chosen: Content, rejected: Content) -> Preference:
    prompt, (chosen, rejected) = _separate(row, [chosen, rejected])
    if chosen == rejected:
        raise Unusable("identical sides")
    margin = row.read("margin", parse_number) if row.has("margin") else None
    return Preference(_finish(row, prompt, *ANSWER_FIELDS), chosen, rejected, margin or 0.0)


def parse_pair(row: Fields) -> Preference:
    return preference(row, row.content("chosen"), row.content("rejected"))


def parse_duel(row: Fields) -> Preference:
    first, second = row.content("answer_a"), row.content("answer_b")
    outcome = row.meaning("winner", row.columns.winners)
    if outcome is None:
        value = row.read("winner", parse_text)
        raise row.error("winner", f"say what {value!r:.40} means by mapping a_wins, b_wins or tie to it")
    if outcome in ("", "tie"):
        raise Unusable(outcome or "no winner given")
    return preference(row, *((first, second) if outcome == "a_wins" else (second, first)))


def objection(row: Fields) -> str:
    """Why the row's label keeps its reply from being imitated, or "" if it does not."""
    if not row.has("label") or not (label := row.meaning("label", row.columns.labels)):
        return "no label given"
    return "labelled undesirable" if label == "bad" else ""


def heeding(fields: tuple[str, ...], parse: Callable[[Fields], Example], row: Fields) -> Example:
    """The row's example, unless its label or its score, as far as they are among `fields`, speaks against it."""
    if "label" in fields and (reason := objection(row)):
        raise Unusable(reason)
    if "score" in fields and row.columns.min_score is not None:
        if not row.has("score") or (score := row.read("score", parse_number)) is None:
            raise Unusable("no score given")
        if score < row.columns.min_score:
            raise Unusable("rated below min_score")
    return parse(row)


def demonstration(row: Fields, reply: Content) -> Demonstration:
    prompt, (reply,) = _separate(row, [reply])
    if row.has("reasoning"):
        *earlier, last = as_turns(reply, "assistant")
        reply = [*earlier, last | {"reasoning_content": row.read("reasoning", parse_text)}]
    return Demonstration(_finish(row, prompt), reply)


def parse_completion(row: Fields) -> Demonstration:
    return demonstration(row, row.content("completion"))


def parse_conversation(row: Fields) -> Demonstration:
    return _from_turns(row, as_turns(_prompt(row), "user"))


def _from_turns(row: Fields, turns: list[Message]) -> Demonstration:
    replies = [index for index in reply_positions(turns) if index and not is_blank([turns[index]])]
    if not replies:
        raise Unusable("no reply")
    first = next(index for index in reply_positions(turns) if index)
    return Demonstration(_finish(row, turns[:first], "text"), as_reply(turns[first : replies[-1] + 1]))


def parse_plain_text(row: Fields) -> Demonstration:
    text = row.content("text")
    if is_blank(text):
        raise Unusable("empty text")
    return Demonstration(Prompt("", row.others("text")), text) if isinstance(text, str) else _from_turns(row, text)


def parse_prompt(row: Fields) -> Prompt:
    return _finish(row, _prompt(row))
