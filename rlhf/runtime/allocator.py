"""Two settings of glibc's allocator: one for loading or saving a model, and one for running it."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_M_MXFAST, _M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = 1, -1, -3, -4  # from malloc.h
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


@contextmanager
def whole_models() -> Iterator[None]:
    """Maps each weight on its own, so that freed copies leave no holes. Afterwards the heap is set up for running."""
    if _GLIBC:
        _GLIBC.mallopt(_M_MMAP_MAX, 2**16)
        _GLIBC.mallopt(_M_MMAP_THRESHOLD, 2**17)
        _GLIBC.malloc_trim(0)
    try:
        yield
    finally:
        _for_running()


def return_unused() -> None:
    """Gives the heap's holes back to the system."""
    with whole_models():
        pass


def _for_running() -> None:
    """Keeps freed memory for the next tensor. Mapped afresh, its page faults cost as much as the arithmetic."""
    if not _GLIBC:
        return
    for option, value in {_M_MMAP_MAX: 0, _M_TRIM_THRESHOLD: 2**31 - 1, _M_MXFAST: 0}.items():
        _GLIBC.mallopt(option, value)
