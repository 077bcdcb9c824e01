"""Two settings of glibc's allocator: one for loading or saving a model, and one for running it."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_M_MXFAST, _M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = 1, -1, -3, -4  # from malloc.h
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None

_WHOLE_MODELS = {_M_MMAP_MAX: 2**16, _M_MMAP_THRESHOLD: 2**17}
# Keeps freed memory for the next tensor. Mapped afresh, its page faults cost as much as the arithmetic.
_RUNNING = {_M_MMAP_MAX: 0, _M_TRIM_THRESHOLD: 2**31 - 1, _M_MXFAST: 0}
# Left alone, glibc raises its two thresholds as large blocks are freed, up to these. Once set, they stay as set.
_DEFAULTS = {_M_MMAP_MAX: 2**16, _M_MMAP_THRESHOLD: 2**25, _M_TRIM_THRESHOLD: 2**26, _M_MXFAST: 128}

_open_blocks = 0


@contextmanager
def tuned() -> Iterator[None]:
    """Sets the heap up for running. The settings cannot be read, so the outermost block ends with glibc's defaults."""
    global _open_blocks
    _open_blocks += 1
    _set(_RUNNING, trim=False)
    try:
        yield
    finally:
        _open_blocks -= 1
        if not _open_blocks:
            _set(_DEFAULTS, trim=True)


@contextmanager
def whole_models() -> Iterator[None]:
    """Maps each weight on its own, so that freed copies leave no holes. Afterwards the heap is set up for running."""
    _set(_WHOLE_MODELS, trim=True)
    try:
        yield
    finally:
        _set(_RUNNING, trim=False)


def return_unused() -> None:
    """Gives the heap's holes back to the system."""
    _set(_RUNNING, trim=True)


def _set(options: dict[int, int], trim: bool) -> None:
    if _GLIBC:
        for option, value in options.items():
            _GLIBC.mallopt(option, value)
        if trim:
            _GLIBC.malloc_trim(0)
