"""Finds the token that completes a stop string."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

_PART_OF_A_CHARACTER = "\ufffd"


@dataclass(frozen=True)
class StopStrings:
    """`decode` gives the text of ids, special tokens included."""

    strings: tuple[str, ...]
    decode: Callable[[Sequence[int]], str]
    _last_tokens: dict[int, bool] = field(default_factory=dict, compare=False, repr=False)

    def end(self, ids: Sequence[int], searched: int = 0) -> int | None:
        """How many of `ids` it takes to spell a stop string, given that the first `searched` do not."""
        reach = max(len(string.encode()) for string in self.strings)  # a token has at least one byte
        for end in range(searched + 1, len(ids) + 1):
            if self._may_be_last(ids[end - 1]):
                text = self.decode(ids[max(0, end - reach) : end])
                if any(string in text for string in self.strings):
                    return end
        return None

    def _may_be_last(self, token: int) -> bool:
        if token not in self._last_tokens:
            text = self.decode([token])
            self._last_tokens[token] = _PART_OF_A_CHARACTER in text or any(each[-1] in text for each in self.strings)
        return self._last_tokens[token]
