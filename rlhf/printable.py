"""Text from users and models stays text, on a page or in a terminal."""

import re

# Control codes drive terminals, direction overrides reorder text, and lone surrogates cannot be saved.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """The text, with whatever is not for display spelled out as an escape sequence."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r\n", "\n"))
