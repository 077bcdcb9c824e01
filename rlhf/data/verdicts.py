"""Whether a column or a message field that nothing reads may say that some replies are bad."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from rlhf.data.tables import column_name
from rlhf.data.values import BAD_LABELS, GOOD_LABELS, is_empty, nested_fields

# Words in a name. A high value is praise in the first two, and blame in the third.
_RATING = re.compile(r"rat(ed|ings?)|scores?|stars|grade")
_PRAISE = re.compile(
    rf"(is)?({_RATING.pattern}|labels?|rewards?|rank|quality|(up|down)?votes?|thumbs?|feedback|verdict|liked?|eval|"
    r"judge?ment|kto|good|ok|keep|correct(ness)?|desirable|accepted|approved|chosen|preferred|pass(ed)?|success|"
    r"helpful(ness)?|safe|advantage|weight|loss|train(able)?)"
)
_BLAME = re.compile(r"(is)?(bad|incorrect|wrong|undesirable|rejected|harmful|toxic(ity)?|unsafe|flagged|mask(ed)?)")
# In a counter or a ground truth, 0 and 1 say nothing of the reply.
_NO_FLAG = re.compile(r"id|idx|index|turn|round|column|unnamed|answer|solution|truth")
# Values.
_FAILURE = re.compile(rf"{_BLAME.pattern}|fail(ed|ure)?|error|poor|reject|declined|denied|disliked?|thumbs_?down|👎")
_NUMBER = re.compile(r"-?\d+(\.\d+)?")
_MOST_VERDICTS = 6  # more distinct values than this are something else


def judges(header: str, values: set[str], *, rated: bool = False) -> bool:
    """From its `spellings`. If replies are `rated` already, only a yes or no, or a measure of harm, adds a doubt."""
    items, blames = _items(values), names_a_fault(header)
    if any(map(_FAILURE.fullmatch, items)):
        return True
    is_flag = bool(items) and items <= {*GOOD_LABELS, *BAD_LABELS}
    if is_flag and max(len(values), len(items)) > 1 and not named(_NO_FLAG, header):
        return True
    if not (blames or named(_PRAISE, header)) or (rated and not is_flag and not blames):
        return False
    if not blames and named(_RATING, header) and all(map(_NUMBER.fullmatch, values)):
        return True  # a rating that every row shares may be the lowest
    return len(values) > 1 or not items.isdisjoint(GOOD_LABELS if blames else BAD_LABELS)


def names_a_fault(header: str) -> bool:
    """Whether a yes in this column is bad, as in `is_toxic`."""
    return named(_BLAME, header)


def parts_of(name: str, header: str, values: list[Any]) -> Iterator[tuple[str, str, set[str]]]:
    """The name, header and `spellings` of a column, and then of each field of its objects."""
    yield name, header, spellings(values)
    inner: dict[tuple[str, str], list[Any]] = {}
    for path, key, part in (field for value in values for field in nested_fields(name, value)):
        if not is_empty(part):
            inner.setdefault((path, key), []).append(part)
    for (path, key), parts in inner.items():
        yield path, key, spellings(parts + [None] * (len(parts) < len(values)))


def spellings(values: Iterable[Any]) -> set[str]:
    """The distinct values. All objects count as one, since no mapping could read them whole."""
    return {"{}" if isinstance(value, dict) else str(value).strip().lower().removesuffix(".0") for value in values}


def named(words: re.Pattern[str], header: str) -> bool:
    return any(map(words.fullmatch, re.split(r"[\W_]+", f"{header.lower()} {snake_case(header)}")))


def snake_case(header: str) -> str:
    return column_name(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", header))


def _items(values: set[str]) -> set[str]:
    """The values, and the items of those that are lists. Empty if they are too many to be verdicts."""
    items: set[str] = set()
    for value in values:
        parts = re.split("[,:]", value) if value.startswith("[") else [value]
        items |= {part.strip("[]{} '\"").removesuffix(".0") for part in parts} - {"", "none", "nan"}
        if len(items) > _MOST_VERDICTS:
            return set()
    return items
