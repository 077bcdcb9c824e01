"""Two settings of glibc's allocator: one for loading or saving a model, and one for running it."""

import ctypes
import platform

_M_MXFAST, _M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = 1, -1, -3, -4  # from malloc.h
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def for_whole_models() -> None:
    """Returns the heap's holes to the system, and maps each weight on its own, so that freed copies leave none."""
    _set({_M_MMAP_MAX: 2**16, _M_MMAP_THRESHOLD: 2**17})
    if _GLIBC:
        _GLIBC.malloc_trim(0)


def for_running() -> None:
    """Keeps freed memory for the next tensor. Mapped afresh, its page faults cost as much as the arithmetic."""
    _set({_M_MMAP_MAX: 0, _M_TRIM_THRESHOLD: 2**31 - 1, _M_MXFAST: 0})


def _set(options: dict[int, int]) -> None:
    if _GLIBC:
        for option, value in options.items():
            _GLIBC.mallopt(option, value)
