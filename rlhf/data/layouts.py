"""The shapes that people keep their data in, and how a row of each becomes an example."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any, Literal

from rlhf.data.columns import (
    CONVERSATION_COLUMNS,
    Columns,
    Fields,
    label_name,
    parse_content,
    parse_list,
    parse_number,
)
from rlhf.data.examples import Content, Demonstration, Message, Prompt, Unusable
from rlhf.data.files import Row, column_name
from rlhf.data.turns import as_reply, as_turns, is_blank, parse_functions, parse_text, reply_positions

Kind = Literal["preferences", "demonstrations", "prompts"]
EXPECTED = {
    "preferences": "chosen and rejected; answer_a, answer_b and winner; or answers and scores",
    "demonstrations": "prompt and completion; instruction and output; messages; or text",
    "prompts": "prompt",
}
_CONTEXT = ("input", "system", "history", "tools")
_ANSWERS = ("chosen", "rejected", "margin", "answer_a", "answer_b", "winner", "answers", "ranked")


@dataclass(frozen=True, slots=True)
class Preference:
    prompt: Prompt
    chosen: Content
    rejected: Content
    margin: float = 0.0


@dataclass(frozen=True, slots=True)
class Rated:
    """One answer and its score, higher being better."""

    answer: Content
    score: float | None


Example = Preference | Demonstration | Prompt


@dataclass(frozen=True, slots=True)
class Layout:
    """`parse` gives the examples of the rows, and for each that cannot be used, the reason."""

    name: str
    kind: Kind
    parse: Callable[[Sequence[Fields]], Iterator[Example | str]]


def recognise(columns: Columns, rows: Sequence[Row]) -> Layout:
    """The layout that the user's mapping points to, or else the richest that the columns allow."""

    def has(*fields: str) -> bool:
        return all(field in columns for field in fields)

    def repeats_a_prompt() -> bool:
        return len({str(row.values.get(columns.names["prompt"])) for row in rows}) < len(rows)

    def has_replies() -> bool:
        contents = (Fields(row, columns).content("prompt") for row in rows)
        ends = [turns[-1]["role"] for turns in contents if isinstance(turns, list) and turns]
        return "assistant" in ends

    asked = columns.mapped.keys()
    if not asked & {"completion", "text"} or asked & set(_ANSWERS):
        if has("chosen", "rejected") and not asked & {"answer_a", "answers", "ranked"}:
            return Layout("chosen and rejected", "preferences", _each(_pair))
        if has("answer_a", "answer_b", "winner") and not asked & {"answers", "ranked"}:
            return Layout("two answers and a winner", "preferences", _each(_duel))
        if has("prompt", "answers") or has("prompt", "ranked"):
            return Layout("several answers a row", "preferences", _rated_lists)
        for together in (("chosen", "rejected"), ("answer_a", "answer_b", "winner")):
            found = [field for field in together if has(field) and (field != "winner" or field in asked)]
            if found:
                missing = " and ".join(field for field in together if not has(field))
                raise columns.error(f"found {found[0]} but no {missing}. Map it with field=column.")
    if has("prompt", "completion") and "text" not in asked:
        if asked & {"score", "rank"} or ((has("score") or has("rank")) and repeats_a_prompt()):
            return Layout("one rated answer a row", "preferences", _rated_rows)
        return Layout("prompt and completion", "demonstrations", _each(_completion))
    if has("prompt") and "text" not in asked:
        if columns.names["prompt"] in CONVERSATION_COLUMNS and has_replies():
            return Layout("conversations", "demonstrations", _each(_conversation))
        return Layout("prompts", "prompts", _each(_lone_prompt))
    if has("text"):
        return Layout("plain text", "demonstrations", _each(_plain_text))
    expected = "; ".join(EXPECTED.values())
    raise columns.error(f"no known layout. Expected {expected}. Map other names with field=column.")


def _each(parse: Callable[[Fields], Example]) -> Callable[[Sequence[Fields]], Iterator[Example | str]]:
    return lambda rows: (_attempt(parse, row) for row in rows)


def _attempt(parse: Callable[..., Example], *arguments: Any) -> Example | str:
    try:
        return parse(*arguments)
    except Unusable as reason:
        return str(reason)


def _prompt(row: Fields) -> Content:
    """The prompt column with the columns that extend it. Empty only in data that has no prompts."""
    if "prompt" not in row.columns:
        return ""
    prompt = row.content("prompt")
    if isinstance(prompt, str):
        if row.has("input"):
            prompt = "\n\n".join(filter(None, (prompt, row.read("input", parse_text))))
        # An instruction is addressed to someone, so it is a turn even for a model without a template.
        if row.columns.names["prompt"] == "instruction" or "system" in row.columns or row.has("history"):
            prompt = as_turns(prompt, "user")
    elif prompt and prompt[-1]["role"] == "assistant" and is_blank(prompt[-1:]):
        prompt = prompt[:-1]  # a transcript that ends with the cue "Assistant:"
    if is_blank(prompt):
        raise Unusable("empty prompt")
    return row.read("history", _history) + as_turns(prompt, "user") if row.has("history") else prompt


def _history(value: Any) -> list[Message]:
    turns: list[Message] = []
    for item in parse_list(value):
        if isinstance(item, list) and len(item) == 2:
            turns += as_turns(parse_text(item[0]), "user") + as_turns(parse_text(item[1]), "assistant")
        else:
            turns += as_turns(parse_content(item), "user")
    return turns


def _finish(row: Fields, content: Content, *consumed: str) -> Prompt:
    """The prompt with the row's system prompt, tools and other columns."""
    if content and row.has("system") and as_turns(content, "user")[0]["role"] != "system":
        content = as_turns(row.read("system", parse_text), "system") + as_turns(content, "user")
    tools = row.read("tools", parse_functions) if row.has("tools") else None
    nested = row.row.values.get(row.columns.names.get("prompt", ""))
    if isinstance(nested, dict) and nested.get("tools"):  # OpenAI keeps them beside the messages
        tools = row.read("prompt", lambda value: parse_functions(value["tools"]))
    if content and tools:
        first, *rest = as_turns(content, "user")
        content = [first | {"tools": tools}, *rest]
    if isinstance(content, list) and content[-1]["role"] == "assistant":
        raise Unusable("prompt ends with an assistant turn")
    return Prompt(content, row.others(*_CONTEXT, *consumed))


def _separate(prompt: Content, answers: list[Content]) -> tuple[Content, list[Content]]:
    """The prompt and the bare replies, whether or not the answers repeat the conversation."""
    if any(is_blank(as_turns(answer, "assistant")[-1:]) for answer in answers):
        raise Unusable("empty answer")
    if all(isinstance(answer, str) for answer in answers):
        return prompt, answers
    sides = [as_turns(answer, "assistant") for answer in answers]
    if any(side[-1]["role"] != "assistant" for side in sides):
        raise Unusable("answer does not end with an assistant turn")
    context = as_turns(prompt, "user") if prompt else []
    if all(side[0]["role"] == "assistant" for side in sides):
        return context or "", [as_reply(side) for side in sides]
    system = [turn for turn in context[:1] if turn["role"] == "system"]
    sides = [{"assistant": context, "system": []}.get(side[0]["role"], system) + side for side in sides]
    for end in reversed(reply_positions(sides[0])):
        if end and all(side[:end] == sides[0][:end] and end in reply_positions(side) for side in sides):
            return sides[0][:end], [as_reply(side[end:]) for side in sides]
    raise Unusable("sides answer different prompts")


def _preference(row: Fields, chosen: Content, rejected: Content) -> Preference:
    prompt, (chosen, rejected) = _separate(_prompt(row), [chosen, rejected])
    if chosen == rejected:
        raise Unusable("identical sides")
    margin = row.read("margin", parse_number) if row.has("margin") else None
    return Preference(_finish(row, prompt, *_ANSWERS), chosen, rejected, margin or 0.0)


def _pair(row: Fields) -> Preference:
    return _preference(row, row.content("chosen"), row.content("rejected"))


def _duel(row: Fields) -> Preference:
    first, second = row.content("answer_a"), row.content("answer_b")
    label = row.read("winner", label_name)
    if not label:
        raise Unusable("no winner given")
    if label not in row.columns.winners:
        value = row.read("winner", parse_text)
        raise row.error("winner", f"say what {value!r:.40} means by mapping a_wins, b_wins or tie to it")
    if row.columns.winners[label] == "tie":
        raise Unusable("tie")
    return _preference(row, *((first, second) if row.columns.winners[label] == "a_wins" else (second, first)))


def _rated_lists(rows: Sequence[Fields]) -> Iterator[Example | str]:
    for row in rows:
        yield from _all_pairs(row, _read_rated_list(row))


def _read_rated_list(row: Fields) -> list[Rated]:
    field = "ranked" if "ranked" in row.columns else "answers"
    if not row.has(field):
        return []
    if field == "ranked":
        return row.read(field, lambda value: [_rated(a, -n) for n, a in enumerate(parse_list(value))])
    for by, sign in (("scores", 1), ("ranks", -1)):
        if by in row.columns:
            answers = row.read(field, lambda value: list(map(parse_content, parse_list(value))))
            numbers = row.read(by, lambda value: list(map(parse_number, parse_list(value))))
            if len(numbers) != len(answers):
                raise row.error(by, f"{len(numbers)} values for {len(answers)} answers")
            return [Rated(a, n and sign * n) for a, n in zip(answers, numbers, strict=True)]
    return row.read(field, lambda value: list(map(_rated_object, parse_list(value))))


def _rated(answer: Any, score: float | None) -> Rated:
    return Rated(parse_content(answer), score)


def _rated_object(value: Any) -> Rated:
    item = {column_name(key): part for key, part in value.items()} if isinstance(value, dict) else {}
    texts = [item[key] for key in ("response", "answer", "completion", "text", "content") if key in item]
    for key in ("score", "rating", "reward", "overall_score", "rank"):
        if texts and key in item:
            number = parse_number(item[key])
            return _rated(texts[0], -number if number and key == "rank" else number)
    raise ValueError("the answers have no order. Map scores or ranks, or map ranked if the best comes first")


def _rated_rows(rows: Sequence[Fields]) -> Iterator[Example | str]:
    groups: dict[str, tuple[Fields, list[Rated]]] = {}
    for row in rows:
        by_rank = "rank" in row.columns.mapped or "score" not in row.columns
        number = row.read("rank" if by_rank else "score", parse_number)
        key = str([row.content("prompt"), *(row.read(field, str) for field in _CONTEXT if row.has(field))])
        rated = Rated(row.content("completion"), -number if number and by_rank else number)
        groups.setdefault(key, (row, []))[1].append(rated)
    for row, answers in groups.values():
        yield from _all_pairs(row, answers)


def _all_pairs(row: Fields, answers: list[Rated]) -> Iterator[Example | str]:
    if len(answers) < 2:
        yield "fewer than two answers"
    for first, second in combinations(answers, 2):
        if first.score is None or second.score is None:
            yield "no score given"
        elif first.score == second.score:
            yield "tie"
        else:
            better, worse = (first, second) if first.score > second.score else (second, first)
            yield _attempt(_preference, row, better.answer, worse.answer)


def _completion(row: Fields) -> Demonstration:
    # In unpaired preference data, half of the completions show what not to say.
    if str(row.row.values.get("label")).strip().lower() == "false":
        raise Unusable("labelled undesirable")
    prompt, (reply,) = _separate(_prompt(row), [row.content("completion")])
    return Demonstration(_finish(row, prompt), reply)


def _conversation(row: Fields) -> Demonstration:
    return _from_turns(row, as_turns(_prompt(row), "user"))


def _from_turns(row: Fields, turns: list[Message]) -> Demonstration:
    replies = [index for index in reply_positions(turns) if index and not is_blank([turns[index]])]
    if not replies:
        raise Unusable("no reply")
    first = next(index for index in reply_positions(turns) if index)
    return Demonstration(_finish(row, turns[:first], "text"), as_reply(turns[first : replies[-1] + 1]))


def _plain_text(row: Fields) -> Demonstration:
    text = row.content("text")
    if is_blank(text):
        raise Unusable("empty text")
    return (
        Demonstration(Prompt("", row.others("text")), text)
        if isinstance(text, str)
        else _from_turns(row, text)
    )


def _lone_prompt(row: Fields) -> Prompt:
    return _finish(row, _prompt(row))
