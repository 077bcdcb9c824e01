"""Reads a grade out of an endpoint's answer. What is in doubt is not read."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

_MARKS = r"""[ \t*_`"'#()\[\]{}]*"""  # emphasis, quotes and brackets around a grade
_LEAD = r"(?:[^\n]*(?::|\bis\b))?"  # "Grade:" or "The better one is"
_TAIL = r"(?: ?/ ?\d+| out of \d+)?"
_LEAST_MASS = 0.5  # of all grades together, at the token that begins the stated one


def expected_score(choice: Mapping[str, Any], grades: Mapping[str, float]) -> float:
    """Of one of a chat completion's `choices`: under its `top_logprobs` where the grade stands, or else the grade's."""
    text = choice["message"].get("content") or ""
    if not (stated := _stated(text, grades, finished=choice.get("finish_reason") != "length")):
        return math.nan
    grade, start = stated
    chances = _chances((choice.get("logprobs") or {}).get("content") or (), text, start, grades)
    if (mass := sum(chances.values())) < _LEAST_MASS or grade not in chances:
        return grades[grade]
    return sum(chance * grades[each] for each, chance in chances.items()) / mass


def _stated(text: str, grades: Mapping[str, float], *, finished: bool) -> tuple[str, int] | None:
    """The grade and its position: the last line is one, or else the first is, or it opens as "Yes, because" does."""
    named = {grade.casefold(): grade for grade in grades}
    start = text.rfind("</think>") + len("</think>") if "</think>" in text else 0
    if "<think>" in text[start:]:
        return None
    answer, grade = text[start:].rstrip(), f"({'|'.join(map(re.escape, grades))})"
    alone = rf"{_MARKS}{grade}{_MARKS}{_TAIL}{_MARKS}[.!]?{_MARKS}"
    patterns = [rf"(?m)^{_LEAD}{alone}\Z"] if finished else [rf"\A\s*{alone}\Z"]
    patterns += [rf"\A\s*{_LEAD}{alone}\r?\n", rf"\A\s*{_MARKS}(?=[^\W\d]{{2}}){grade}{_MARKS}[,.!:;]"]
    for pattern in patterns:
        if (found := re.search(pattern, answer, re.IGNORECASE)) and found[1].casefold() in named:
            return named[found[1].casefold()], start + found.start(1)
    return None


def _chances(tokens: Sequence[Any], text: str, start: int, grades: Mapping[str, float]) -> dict[str, float]:
    """The probability of each grade at the token that holds `text[start]`.

    It is found from the end, since the tokens may begin with reasoning that the text lacks.
    """
    ending, tail = text[start:].rstrip(), ""
    for token in reversed(tokens):
        if not tail and token["token"].strip() not in text:  # the stop token
            continue
        tail = token["token"] + tail
        if len(tail.rstrip()) >= len(ending):
            break
    if not tail.rstrip().endswith(ending):
        return {}
    before = tail.rstrip().removesuffix(ending).strip()  # a token may hold a bracket and the grade
    chances: dict[str, float] = {}
    for other in token.get("top_logprobs") or ():
        spelled = other["token"].strip().removeprefix(before).casefold()
        begun = [grade for grade in grades if spelled and grade.casefold().startswith(spelled)]
        if len(begun) > 1 and other["token"] == token["token"]:  # a later token decides
            return {}
        if len(begun) == 1:
            chances[begun[0]] = chances.get(begun[0], 0.0) + math.exp(other["logprob"])
    return chances
