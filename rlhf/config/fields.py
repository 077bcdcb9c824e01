"""The types of settings, and the marks that say what a setting means to a job."""

from collections.abc import Callable, Mapping
from enum import Enum, auto
from os import PathLike
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, Field

T = TypeVar("T")


class Mark(Enum):
    """Goes into a field's `Annotated`. A setting with no mark identifies its job by its value."""

    MODEL = auto()  # may name a model, which identifies the job by its files
    CODE = auto()  # may name a function or class, which identifies the job by its code
    DATA = auto()  # names data, which identifies the job by its examples
    FILE = auto()  # may name another file or folder
    FREE = auto()  # a job may be continued with another value
    LENGTH = auto()  # says how long the job is: a finished one goes on when it changes
    START = auto()  # decides what a checkpoint's tensors mean, so a branch cannot change it


PATHS = (Mark.MODEL, Mark.CODE, Mark.DATA, Mark.FILE)


def marked(settings: BaseModel | type[BaseModel], *marks: Mark) -> list[str]:
    """The names of the settings that have any of these marks."""
    fields = (settings if isinstance(settings, type) else type(settings)).model_fields
    return [name for name, field in fields.items() if any(mark in field.metadata for mark in marks)]


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _several(value: Any) -> Any:
    """A list of rows is one source of data."""
    is_several = isinstance(value, list | tuple) and not (value and isinstance(value[0], Mapping))
    return value if is_several else [value]


def _source(value: Any) -> Any:
    if isinstance(value, str | PathLike):
        return str(value)
    from rlhf.data import InMemory

    return value if isinstance(value, InMemory) else InMemory(value)


Location = Annotated[str, BeforeValidator(lambda value: str(value) if isinstance(value, PathLike) else value)]
Several = Annotated[list[T], BeforeValidator(_several)]
Source = Annotated[Any, BeforeValidator(_source)]
"""Of data: a name, or rows in memory."""
Function = Location | Callable[..., Any]
Share = Annotated[float, Field(ge=0, le=1)]
