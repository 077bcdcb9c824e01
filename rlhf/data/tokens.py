"""Plain text to ids and back, and the special tokens that a tokenizer puts around text."""

from collections.abc import Sequence
from typing import Any

from rlhf.data.examples import Ids

_CONTEXT_CHARACTERS = 32
BREAK = "\ufdd0"
"""No token spans this mark, and it has no id. Unicode reserves the character for a program's own use."""


class Tokens:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        # One shared object for each id makes a stored token cost 8 bytes instead of 40.
        self._shared = list(range(max(tokenizer.get_vocab().values()) + 1))
        self._backend = getattr(tokenizer, "backend_tokenizer", None)
        self.added = frozenset(tokenizer.get_added_vocab().values())
        (self._letter,) = self.encode(["a"])
        marked = tuple(tokenizer("a")["input_ids"])
        start = marked.index(self._letter[0])
        self.opening: Ids = marked[:start]
        self.closing: Ids = marked[start + len(self._letter) :]

    def encode(self, texts: Sequence[str]) -> list[Ids]:
        """Ids with no special tokens added."""
        pieces = [text.split(BREAK) for text in texts]
        rows = self._encode([first for first, *_ in pieces])
        for index, parts in enumerate(pieces):
            if len(parts) > 1:
                rows[index] += tuple(token for part in parts[1:] for token in self.continuation("\n", part))
        return rows

    def _encode(self, texts: Sequence[str]) -> list[Ids]:
        if not texts:
            return []
        if self._backend is None or self._backend.truncation or self._backend.padding:
            # This call also clears the truncation and padding that an earlier one left switched on.
            rows = self.tokenizer(list(texts), add_special_tokens=False, verbose=False)["input_ids"]
        else:
            rows = [row.ids for row in self._backend.encode_batch_fast(texts, add_special_tokens=False)]
        return [tuple(map(self._shared.__getitem__, row)) for row in rows]

    def opened(self, ids: Ids) -> Ids:
        """With the BOS that the model expects, unless the text already spells it."""
        return ids if ids[: len(self.opening)] == self.opening else self.opening + ids

    def continuation(self, before: str, text: str) -> Ids:
        """The ids of `text` when it follows `before`, whose own ids must stay as they are.

        Alone, `text` would get a leading space from SentencePiece. Joined to `before`, its first token
        may merge with the last one there; other characters then stand in as the context.
        """
        for context in (before[-_CONTEXT_CHARACTERS:], "\n", "0"):
            head, joined = self.encode([context, context + text])
            if joined[: len(head)] == head:
                return joined[len(head) :]
        return self.encode([text])[0]

    def decode(self, ids: Sequence[int], *, special: bool = True) -> str:
        """The text of ids that follow other text, so with any leading space."""
        options = {"skip_special_tokens": not special, "clean_up_tokenization_spaces": False}
        head, joined = self.tokenizer.decode([list(self._letter), [*self._letter, *ids]], **options)
        return joined[len(head) :]

    def spell(self, ids: Sequence[int]) -> str:
        """Special tokens as a template writes them."""
        return "".join(self.tokenizer.convert_ids_to_tokens(list(ids)))
