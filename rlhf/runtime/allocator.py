"""Two settings of glibc's allocator: one for loading a model, and one for running it."""

import ctypes
import platform

_M_MXFAST, _M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = 1, -1, -3, -4  # from malloc.h


def for_loading() -> None:
    """Maps each weight on its own, so that the copies that loading frees leave no holes in the heap."""
    _set({_M_MMAP_MAX: 2**16, _M_MMAP_THRESHOLD: 2**17})


def for_running() -> None:
    """Keeps freed memory for the next tensor. Mapped afresh, its page faults cost as much as the arithmetic."""
    _set({_M_MMAP_MAX: 0, _M_TRIM_THRESHOLD: 2**31 - 1, _M_MXFAST: 0})


def _set(options: dict[int, int]) -> None:
    if platform.libc_ver()[0] == "glibc":
        for option, value in options.items():
            ctypes.CDLL(None).mallopt(option, value)
