"""A checkable reward for instructions.jsonl: did the reply follow its rule, and is it a whole sentence?"""

import re


def _words(text: str) -> list[str]:
    return re.findall(r"[\w']+", text.lower())


_RULES = {
    "starts_with": lambda text, word: _words(text)[:1] == [word.lower()],
    "contains": lambda text, word: word.lower() in _words(text),
    "max_words": lambda text, most: len(_words(text)) <= int(most),
    "no_commas": lambda text, _: "," not in text,
}


def follows_rule(completions: list[list[dict[str, str]]], rule: list[str], argument: list[str]) -> list[float]:
    """1 or 0. Without the demand for a sentence, saying nothing would satisfy half of the rules."""
    texts = [completion[0]["content"].strip() for completion in completions]
    return [
        float(len(_words(text)) >= 5 and text.rstrip('"').endswith((".", "!", "?")) and _RULES[name](text, value))
        for text, name, value in zip(texts, rule, argument, strict=True)
    ]
