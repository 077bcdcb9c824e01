"""Prompt and reply as two texts, the way that a cross-encoder reads them."""

from collections.abc import Sequence
from itertools import groupby

from rlhf.data.control import ControlTokens
from rlhf.data.examples import Content, Ids
from rlhf.data.template import tools_as_text
from rlhf.data.tokens import Tokens
from rlhf.data.turns import as_reply

TextPair = tuple[str, str]


class PairFormat:
    """The ids of `tokenizer(prompt, reply)`. A reply to no prompt is one text."""

    def __init__(self, tokens: Tokens, control: ControlTokens) -> None:
        self._tokens, self._control = tokens, control
        sample = tokens.tokenizer("a", "a", return_special_tokens_mask=True)
        runs = groupby(zip(sample["input_ids"], sample["special_tokens_mask"], strict=True), key=lambda each: each[1])
        markers = [tuple(token for token, _ in run) for special, run in runs if special]
        self.separator: Ids = markers[1 if tokens.opening else 0]

    def scored_texts(self, prompt: Content, replies: Sequence[Content]) -> list[TextPair]:
        first = self._plain(prompt)
        return [(first, self._plain(reply)) for reply in replies]

    def scored_ids(self, texts: Sequence[TextPair]) -> list[Ids]:
        tokens, ids = self._tokens, self._tokens.encode([text for pair in texts for text in pair])
        return [
            tokens.opening + (first and first + self.separator) + second + tokens.closing
            for first, second in zip(ids[::2], ids[1::2], strict=True)
        ]

    def _plain(self, content: Content) -> str:
        """Several turns are named by their roles. A separator that is typed in the text stays text."""
        if isinstance(text := as_reply(content), list):
            turns = tools_as_text(text, text[0].get("tools"))
            named = (f"{turn['role'].capitalize()}: {turn['content']}" for turn in turns)
            text = turns[0]["content"] if len(turns) == 1 else "\n\n".join(named)
        return self._control.as_text({"role": "user", "content": text})["content"]


class TokenTypes:
    """The `token_type_ids` that a tokenizer gives with the ids of one text, or of two around `separator`."""

    def __init__(self, tokens: Tokens, separator: Ids) -> None:
        self._one, self._two = (
            tokens.tokenizer(*["a"] * count, return_token_type_ids=True)["token_type_ids"] for count in (1, 2)
        )
        self._opening, self._closing, self._separator = len(tokens.opening), len(tokens.closing), separator

    def __call__(self, ids: Ids) -> Ids:
        start, end = self._opening, len(ids) - self._closing
        paired = bool(self._separator) and self._separator[0] in ids[start:end]
        sample = self._two if paired else self._one
        second = ids.index(self._separator[0], start) + len(self._separator) if paired else end
        closing = len(sample) - self._closing
        body = [sample[start if at < second else closing - 1] for at in range(start, end)]
        return (*sample[:start], *body, *sample[closing:])[: len(ids)]
