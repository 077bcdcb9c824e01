"""Keeps Python's garbage collector off the libraries' objects. Going over them costs a command two seconds."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_NEVER = 2**30
_usual: list[tuple[int, int, int]] = []


@contextmanager
def postponed() -> Iterator[None]:
    """No full collection until `resume`. Only for the command: a program that calls the API owns its collector."""
    _usual.append(usual := gc.get_threshold())
    gc.set_threshold(*usual[:2], _NEVER)
    try:
        yield
    finally:
        _usual.clear()
        gc.set_threshold(*usual)


def resume() -> None:
    """Call between importing the libraries and any code of the user's: what exists now is never collected."""
    if _usual:
        gc.set_threshold(*_usual.pop())
        gc.freeze()
