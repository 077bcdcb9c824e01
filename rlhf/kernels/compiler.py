"""Runs a plain kernel as it is, or compiled for any number of tokens."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor

from rlhf.kernels import private

T = TypeVar("T")

_VARIANTS = 64  # of one kernel, over all models of a process


@dataclass
class Compiler:
    """A kernel can first meet a new type or width in the middle of a run. If it fails to compile, all run plain."""

    on_failure: Callable[[Exception], None] = lambda error: None
    enabled: bool = False

    def run(self, kernel: Callable[..., T], *arguments: Any) -> T:
        """`kernel` must not write to its arguments. Autograd does not see through it."""
        if self.enabled:
            try:
                with torch.no_grad(), private.allow_variants(_VARIANTS):
                    return _compiled(kernel)(*map(_prepared, arguments))
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # no Triton, no C compiler, or a card that they do not support
                self.enabled = False
                self.on_failure(error)
        return kernel(*arguments)


@cache
def _compiled(kernel: Callable[..., T]) -> Callable[..., T]:
    return torch.compile(kernel, dynamic=False)


def _prepared(argument: Any) -> Any:
    if isinstance(argument, Tensor):
        private.leave_sizes_open(argument := argument.detach())
    return argument
