"""Tells one reward function from another by its code, and by the values that are bound to it."""

import argparse
import ast
import dataclasses
import enum
import functools
import hashlib
import re
import string
import sys
import types
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from numbers import Number
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch

from rlhf.rewards.importing import is_installed, names_rubric, source_file, sources
from rlhf.rewards.judges import read_rubric

_LITERALS = (type(None), str, bytes, range, PurePath, enum.Enum, np.generic, Number)
_SAMPLED_NUMBERS = 4096  # of an array or a tensor
_DEEPEST = 40

_first_form: dict[str, str] = {}  # a function's fingerprint after jobs have used it, and the one that it had before


def fingerprint(reward: str | Callable[..., Any]) -> str:
    """A named function or class counts by its source files, comments aside, and an object by all that it refers to."""
    if callable(reward):
        found = _hash(_describe(reward, {}, 0))
        return _first_form.get(found, found)
    if names_rubric(reward):
        return read_rubric(reward).fingerprint
    file = source_file(reward)
    return _hash(map(_without_comments, sources(file).values() if file else ()))


@contextmanager
def in_use(reward: Callable[..., Any]) -> Iterator[None]:
    """What a function changes while it scores, such as a cache or a count of calls, does not make it another."""
    before = fingerprint(reward)
    try:
        yield
    finally:
        _first_form[_hash(_describe(reward, {}, 0))] = before


def _hash(parts: Iterator[str]) -> str:
    return hashlib.sha256("\0".join(parts).encode(errors="backslashreplace")).hexdigest()[:16]


def _without_comments(source: bytes) -> str:
    try:
        return ast.unparse(ast.parse(source))
    except (SyntaxError, ValueError):
        return repr(source)


def _describe(value: Any, met: dict[int, Any], depth: int) -> Iterator[str]:
    """Texts that are the same in every process: no addresses, and sets in order."""
    if isinstance(value, _LITERALS):
        yield repr(value)
    elif isinstance(value, set | frozenset):
        yield from sorted(_hash(_describe(each, {}, depth + 1)) for each in value if depth < _DEEPEST)
    elif id(value) not in met and depth < _DEEPEST:
        met[id(value)] = value  # kept alive, or another object could get its id
        yield type(value).__qualname__
        for part in _parts(value):
            yield from _describe(part, met, depth + 1)


def _parts(value: Any) -> list[Any]:
    match value:
        case dict():
            return [*value.items()]
        case list() | tuple() | deque():
            return [*value]
        case string.Template():
            return [value.template]
        case re.Pattern():
            return [value.pattern, value.flags]
        case np.ndarray() | torch.Tensor():
            flat = value.reshape(-1)
            return [] if getattr(flat, "is_meta", False) else flat[:: len(flat) // _SAMPLED_NUMBERS + 1].tolist()
        case torch.nn.Module():
            return [type(value), *value.parameters()]
        case functools.partial():
            return [value.func, value.args, value.keywords]
        case types.MethodType():
            return [value.__func__, value.__self__]
        case property():
            return [value.fget]
        case types.CodeType():
            return [value.co_code, value.co_consts, value.co_names]
        case types.FunctionType():
            return _function_parts(value)
        case types.ModuleType():
            file = _users_file(value.__name__)
            return [value.__name__, file and fingerprint(f"{file}:")]
        case type() if _is_users(value.__module__):
            methods = {name: each for name, each in vars(value).items() if not _is_bookkeeping(name, each)}
            return [value.__qualname__, value.__bases__, methods]
        case type():
            return [value.__module__, value.__qualname__]
        case types.BuiltinFunctionType():  # `pattern.search`, for one, is bound to its pattern
            return [value.__module__, value.__qualname__, value.__self__]
    if type(value).__module__.startswith("pandas") and hasattr(value, "to_csv"):
        return [value.to_csv()]
    if hasattr(type(value), "__get__") and hasattr(value, "__wrapped__"):  # a static method, or one with a cache
        return [value.__wrapped__]
    # A library's other objects, such as clients, pools and locks, hold what differs from one process to the next.
    plain = dataclasses.is_dataclass(value) or isinstance(value, types.SimpleNamespace | argparse.Namespace)
    if plain or callable(value) or _is_users(type(value).__module__):
        slots = [getattr(value, name, None) for name in getattr(type(value), "__slots__", ())]
        return [type(value), getattr(value, "__dict__", None), slots]
    return []


def _is_bookkeeping(name: str, attribute: Any) -> bool:
    """What Python itself keeps in a class, such as its module and its first line."""
    return name.startswith(("__", "_abc_")) and not callable(attribute)


def _function_parts(function: types.FunctionType) -> list[Any]:
    cells = [cell.cell_contents for cell in function.__closure__ or () if cell != types.CellType()]
    bound = [function.__qualname__, function.__defaults__, function.__kwdefaults__, cells]
    if not _is_users(function.__globals__.get("__name__", "")):
        return bound
    scope = function.__globals__
    return [*bound, function.__code__, [scope[name] for name in _names(function.__code__) if name in scope]]


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)


def _users_file(module: str) -> str | None:
    file = getattr(sys.modules.get(module), "__file__", None)
    return file if file and not is_installed(Path(file)) else None


def _is_users(module: str) -> bool:
    """A notebook's code, and code that was given to `exec`, is in no file."""
    return module == "__main__" or module not in sys.modules or bool(_users_file(module))
