"""The switches that the layers of one model share, and the copies of its weights that they compute with."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from rlhf.kernels.compiler import Compiler


@dataclass
class Mode:
    dtype: torch.dtype = torch.float32
    adapter: bool = True  # whether LoRA applies
    folded: bool = False  # whether it is folded into a copy of the weights
    sharded: bool = False  # whether trainable weights have masters elsewhere, and so need not be in fp32 here
    prepacked: bool = False  # whether the weights have a copy in the layout that suits many small matmuls
    compiler: Compiler = field(default_factory=Compiler)
    keeps_copies: bool = True  # otherwise each is made for one use, so that only one layer's exist at a time
    copies: dict["Copy", None] = field(default_factory=dict)  # in the order that they were made
    waiting: dict[object, tuple[Tensor, Tensor]] = field(default_factory=dict)  # joined layers' inputs and outputs

    def refresh(self) -> None:
        """Brings the copies up to date with the trained weights."""
        for copy in list(self.copies):
            copy.refresh()

    def drop_copies(self) -> None:
        for copy in list(self.copies):
            copy.drop()


class Copy:
    """A tensor computed from parameters at its first use. It is refreshed in place, since a CUDA graph holds on to it.

    `compute` writes to the tensor that it is given, if it can. Otherwise its result is copied there.
    """

    def __init__(self, mode: Mode, sources: Iterable[Tensor], compute: Callable[[Tensor | None], Tensor]) -> None:
        self._mode, self._compute = mode, compute
        self._changes = any(source.requires_grad for source in sources)
        self._value: Tensor | None = None

    def __call__(self) -> Tensor:
        if self._value is not None:
            return self._value
        value = self._computed(None)
        if self._mode.keeps_copies:
            self._value, self._mode.copies[self] = value, None
        return value

    def refresh(self) -> None:
        if self._value is None or not self._changes:
            return
        if self._value.is_mkldnn:  # such a tensor cannot be written to, and no graph holds it
            self.drop()
        elif (fresh := self._computed(self._value)).data_ptr() != self._value.data_ptr():
            self._value.copy_(fresh)

    def drop(self) -> None:
        self._value = None
        self._mode.copies.pop(self, None)

    def _computed(self, out: Tensor | None) -> Tensor:
        on_cpu, on_cuda = (torch.autocast(device, enabled=False) for device in ("cpu", "cuda"))
        with torch.inference_mode(False), torch.no_grad(), on_cpu, on_cuda:
            return self._compute(out)
