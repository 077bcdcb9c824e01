"""Columns and message fields that a layout did not read, and whether leaving them out could change what is trained.

Nothing here decides what a column means. A doubt becomes a refusal, with the mappings that settle it.
"""

import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

from rlhf.data.columns import CONTEXT_FIELDS, PROMPT_COLUMNS, SAMPLE, Columns, Fields
from rlhf.data.examples import Demonstration, Example, Preference, prompt_in
from rlhf.data.layouts import Layout, unknown_label
from rlhf.data.tables import Row
from rlhf.data.turns import as_turns, text_of
from rlhf.data.values import parse_label
from rlhf.data.verdicts import judges, named, parts_of, snake_case, spellings

_MEDIA = ("image", "images", "audio", "audios", "video", "videos", "image_path", "image_url")
_PROMPT_PARTS = {
    *PROMPT_COLUMNS,
    *("context", "contexts", "passage", "passages", "document", "documents", "article", "instructions"),
    *("system", "system_prompt", "system_message", "system_instruction", "history", "chat_history"),
    *_MEDIA,
}
_REASONING = re.compile(r"reasoning|thinking|thought|cot")
_MESSAGE_PARTS = {"thought", "refusal", "functions", "function_calls", *_MEDIA}
# The last word in the name of a column that says where a row comes from. The second kind may also hold a prompt.
_METADATA = re.compile(
    r"u?u?id|idx|index|hash|dataset|subset|split|url|link|path|file|(file)?name|category|domain|type|tags?|label|"
    r"lang(uage)?|licen[cs]e|model|author|annotator|rater|date|time(stamp)?|meta(data)?"
)
_ORIGIN = re.compile(r"source|src|origin|task|topic")
_REPLY = re.compile(r"response|reply|answer|completion|output|solution|truth")
_CODE = re.compile(r"(?=.*\d)[A-Za-z0-9_.:/-]*|[-\d\s.,:/%]*")  # an id, a number or a date
_POSITION = re.compile(r"(\w+_)?[a-d0-9]|left|right|first|second|true|false")


def leftovers(columns: Columns, layout: Layout) -> list[str]:
    used = {columns.names.get(field) for field in layout.fields}
    return [name for name in columns.found if name not in used]


def check_prompts(columns: Columns, layout: Layout, examples: list[Example]) -> None:
    """Refuses data in which a column seems to belong in the text that the model reads, and is not there."""
    if lost := sorted(columns.messages.unused & _MESSAGE_PARTS - columns.ignored):
        advice = f"Write it into the content, or set columns to unused={'|'.join(lost)}."
        raise columns.error(f"the message field {lost[0]!r} does not reach the model. {advice}")
    if "text" not in columns.mapped and (doubt := next(_prompt_doubts(columns, layout, examples), None)):
        raise columns.error(doubt)


def doubt_about_replies(columns: Columns, layout: Layout) -> str | None:
    """Why the replies cannot be trained on until the user says more. Their prompts still can."""
    doubt = next(_reply_doubts(columns, layout), None) if layout.kind != "prompts" else None
    return doubt and str(columns.error(doubt))


def _prompt_doubts(columns: Columns, layout: Layout, examples: list[Example]) -> Iterator[str]:
    free = _free(columns, layout)
    texts = [name for name in free if _holds_text(columns, name)]
    if "chosen" in layout.fields and _points_at(columns, columns.names["chosen"], texts):
        sides = "" if "answer_a" in columns else " answer_a=COLUMN answer_b=COLUMN"
        yield from _doubt(texts, "may hold an answer, to which chosen only points", f"winner=chosen{sides}")
    if "prompt" not in columns and not all(prompt_in(example).content for example in examples):
        if "text" in layout.fields:
            others = [name for name in texts if name != "title"]
            yield from _doubt(others, "is left out beside the text", "prompt=text completion={0}, or the reverse")
        else:
            yield from _doubt(texts, "holds text, while the pairs have no prompt", "prompt={0}")

    parts = _PROMPT_PARTS - columns.ignored - set(PROMPT_COLUMNS if "prompt" in columns.mapped else ())
    if layout.kind == "prompts" and "input" not in columns:
        parts -= {"input"}  # that of a test, for a reward function
    if layout.kind == "demonstrations":
        parts |= {"choices", "options"} - columns.ignored
    listed = [name for name in columns.found if name in parts or _header_among(parts, columns, name)]
    missing = [name for name in listed if not _reaches(columns, layout, name)]
    for name in missing:
        field = next((field for field in ("system", "history") if field in name), "input")
        is_text = isinstance(_sample(columns, name)[0].values[name], str) and name not in _MEDIA
        can_map = name in free if field not in columns else field == "input" and name == columns.names[field]
        if can_map and (is_text or field == "history"):
            yield from _doubt(missing, "does not reach the prompt", f"{field}={name}")
        yield f"the column {name!r} does not reach the prompt. Write it in as text, or set columns to unused={name}."

    if texts and "prompt" in columns:
        used = [columns.names[field] for field in ("prompt", *CONTEXT_FIELDS) if field in columns]
        prompts = len({str([row.values.get(name) for name in used]) for row in columns.table.rows})
        # Rows that share a prompt are common enough. Here nearly all do, and another column tells them apart.
        if prompts == 1 or layout.kind != "preferences":
            least = 2 if prompts == 1 else 10 * prompts
            telling = [name for name in texts if not named(_REPLY, name) and len(_distinct(columns, name)) >= least]
            yield from _doubt(telling, "differs between rows whose prompts are equal", "input={0}")


def _reply_doubts(columns: Columns, layout: Layout) -> Iterator[str]:
    free, label = _free(columns, layout), columns.names.get("label")
    if layout.kind == "preferences" and "completion" not in layout.fields:
        verdicts = [name for name in free if name in (columns.names.get("winner"), label)]
        varying = [name for name in verdicts if len(_distinct(columns, name)) > 1]
        yield from _doubt(varying, "may say which answer is better", "winner={0} answer_a=COLUMN answer_b=COLUMN")
        if layout.parse_best:
            yield from _verdict_doubts(columns, layout, free)
        return
    if "text" in layout.fields and "label" not in columns.mapped:
        if label in free and not unknown_label(columns) and judges(label, _distinct(columns, label)):
            yield from _doubt([label], "may mark texts as bad", "label={0}")
        return
    if label in free:
        problem = f"has the label {unknown_label(columns)}, which says neither good nor bad"
        yield from _doubt([label], problem, "good=LABEL|LABEL bad=LABEL|LABEL")
    yield from _verdict_doubts(columns, layout, free)
    if "reasoning" in layout.fields:
        thoughts = [name for name in free if named(_REASONING, columns.table.headers[name])]
        thoughts = [name for name in thoughts if _holds_text(columns, name)]
        yield from _doubt(thoughts, "may hold the reasoning", "reasoning={0}")


def _verdict_doubts(columns: Columns, layout: Layout, free: list[str]) -> Iterator[str]:
    """Once a rating or a label is chosen, further ratings are no doubt. A further yes or no still is."""
    chosen = bool(layout.parse_best or {"label", "score"} & columns.mapped.keys() & set(layout.fields))

    def judging(name: str, header: str, values: list[Any]) -> list[str]:
        parts = (part for part in parts_of(name, header, values) if part[0] == name or part[0] not in columns.found)
        return [path for path, key, each in parts if path not in columns.ignored and judges(key, each, rated=chosen)]

    verdicts = [
        path for name in free for path in judging(name, columns.table.headers[name] or name, _values(columns, name))
    ]
    problem, label = "may mark replies as bad", "label={0} good=LABEL bad=LABEL"
    if not chosen:
        rated = "rank={0}" if "rank" in "".join(verdicts[:1]) else "score={0} min_score=NUMBER"
        yield from _doubt(verdicts, problem, f"{rated}, or {label}")
    elif "label" not in layout.fields and (not layout.parse_best or "completion" in layout.fields):
        yield from _doubt(verdicts, problem, label)
    elif verdicts:
        yield (
            f"the column {verdicts[0]!r} {problem}, and no mapping can read it here. "
            f"Remove those replies, and set columns to unused={'|'.join(verdicts)}."
        )
    # Other replies may lack the field, so it varies even where it has one value.
    for name, values in sorted(columns.messages.unused_in_replies.items()):
        if name not in columns.ignored and judging(name, name, [*values, None]):
            remedy = "Remove those replies" if layout.parse_best else "Give such turns a weight of 0"
            yield f"the message field {name!r} {problem}. {remedy}, and set columns to unused={name}."


def _doubt(names: list[str], problem: str, mapping: str) -> Iterator[str]:
    """One about these columns, if there are any."""
    if names:
        yield (
            f"the column {names[0]!r} {problem}. Set columns to "
            f"{mapping.replace('{0}', names[0])}. To train without it, set columns to unused={'|'.join(names)}."
        )


def _free(columns: Columns, layout: Layout) -> list[str]:
    return [name for name in leftovers(columns, layout) if name not in columns.ignored and any(columns.filled(name))]


def _header_among(names: set[str], columns: Columns, name: str) -> bool:
    return name not in columns.ignored and snake_case(columns.table.headers[name]) in names


def _values(columns: Columns, name: str) -> list[Any]:
    return [columns.value(row, name) for row in columns.table.rows]


def _distinct(columns: Columns, name: str) -> set[str]:
    return spellings(_values(columns, name))


def _sample(columns: Columns, name: str) -> list[Row]:
    return list(islice(columns.filled(name), SAMPLE))


def _holds_text(columns: Columns, name: str) -> bool:
    word = re.split(r"[\W_]+", name)[-1]

    def is_text(value: Any) -> bool:
        if isinstance(value, list | dict):
            return any(map(is_text, value.values() if isinstance(value, dict) else value))
        if not isinstance(value, str) or _CODE.fullmatch(value) or value.lower() in ("true", "false"):
            return False
        return not (_ORIGIN.fullmatch(word) and value.isascii() and " " not in value)

    found = [is_text(row.values[name]) for row in _sample(columns, name)]
    return not _METADATA.fullmatch(word) and 2 * sum(found) > len(found)


def _points_at(columns: Columns, name: str, texts: list[str]) -> bool:
    """Whether the column holds only positions or column names, beside answers that they could refer to."""
    lists = any(str(_sample(columns, text)[0].values[text]).startswith("[") for text in texts)
    values = (columns.value(row, name) for row in _sample(columns, name))
    labels = ("" if isinstance(value, list | dict) else parse_label(value) for value in values)
    return (lists or len(texts) > 1 or "completion" in columns) and all(
        label in columns.found or _POSITION.fullmatch(label) for label in labels
    )


def _reaches(columns: Columns, layout: Layout, name: str) -> bool:
    """Whether the column's text is in the examples of most rows, through this column or another."""
    if name == columns.names.get("history") and "prompt" in columns:
        return True
    found = []
    for row in (Fields(row, columns) for row in _sample(columns, name)):
        parsed = (layout.parse_best or layout.parse)([row])
        if example := next((each for each in parsed if not isinstance(each, str)), None):
            given, turns = _squeezed(_opening(row, name)), _turns(example)
            # A `prompt` may be the conversation once more, in some template.
            found.append(given in "".join(turns) or (name == "prompt" and any(turn in given for turn in turns)))
    return 2 * sum(found) >= len(found)


def _opening(row: Fields, name: str) -> str:
    """The text of the column's first turn or item."""
    value = row.columns.value(row.row, name)
    try:
        return text_of(as_turns(row.parse_content(name, value), "user")[:1])
    except ValueError:
        first = value[0] if isinstance(value, list) else value
        return str(first.get("text", first) if isinstance(first, dict) else first)


def _turns(example: Example) -> list[str]:
    parts = [prompt_in(example).content]
    parts += [example.chosen, example.rejected] if isinstance(example, Preference) else []
    parts += [example.reply] if isinstance(example, Demonstration) else []
    return [_squeezed(turn["content"]) for part in parts for turn in as_turns(part, "user") if turn["content"].strip()]


def _squeezed(text: str) -> str:
    return "".join(text.split())
