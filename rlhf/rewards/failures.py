"""What a user needs to mend their code: its traceback, and the completion that it failed on."""

import time
import traceback
from collections.abc import Callable, Sequence

from rlhf.rewards.completion import Completion
from rlhf.rewards.importing import user_frames, user_traceback
from rlhf.runtime.signals import TimeIsUp, within

_SECONDS_TO_SEARCH = 20.0
_SHOWN_CHARACTERS = 1000  # of one text

Attempt = Callable[[Sequence[Completion]], BaseException | None]
"""Calls a reward function on some completions, and returns what it raised."""


def explain(error: BaseException, completions: Sequence[Completion], attempt: Attempt) -> str:
    """The traceback, and a completion on which alone the function raises the same exception at the same place.

    The search halves the batch, so it takes at most 2 log2(n) + 1 more calls.
    """
    deadline, suspects, place = time.monotonic() + _SECONDS_TO_SEARCH, completions, _place(error)

    def recurs(part: Sequence[Completion]) -> BaseException | None:
        if (seconds := deadline - time.monotonic()) <= 0:
            raise TimeIsUp
        again = within(seconds, lambda: attempt(part))
        return again if again is not None and _place(again) == place else None

    try:
        while len(suspects) > 1:
            middle = len(suspects) // 2
            for half in (suspects[:middle], suspects[middle:]):
                if (again := recurs(half)) is not None:
                    suspects, error = half, again
                    break
            else:
                batch = "the whole batch" if suspects is completions else "a batch"
                return (
                    f"{user_traceback(error)}\n\nIt failed on {batch} of {len(suspects)} completions, and not that way "
                    "on either half. So it fails only on several together, or only now and then."
                )
        other = [each for each in reversed(completions) if each.prompt is not suspects[0].prompt][:1]
        heading = "this completion" + (", and on others too" if other and recurs(other) is not None else "")
    except TimeIsUp:
        if len(suspects) > 1:
            return f"{user_traceback(error)}\n\nIt is too slow to find out which completion it failed on."
        heading = "this completion"
    return f"{user_traceback(error)}\n\nIt fails on {heading}:\n{_shown(suspects[0])}"


def _place(error: BaseException) -> tuple[type, list[tuple[str, int | None]]]:
    frames = user_frames(error) or traceback.extract_tb(error.__traceback__)[-1:]
    return type(error), [(frame.filename, frame.lineno) for frame in frames]


def _shown(completion: Completion) -> str:
    """As Python writes the values, since a space or a type is often the cause."""
    fields = {
        "prompt": completion.prompt.content,
        "completion": completion.content,
        "row": {**completion.prompt.columns},
    }
    return "\n".join(f"  {name + ':':<12}{_abridged(repr(value))}" for name, value in fields.items() if value != {})


def _abridged(text: str) -> str:
    extra, half = len(text) - _SHOWN_CHARACTERS, _SHOWN_CHARACTERS // 2
    return f"{text[:half]} [{extra} more characters] {text[-half:]}" if extra > 0 else text
