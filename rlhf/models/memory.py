"""How many tokens a micro-batch and the KV cache may hold. Each has its own budget, and neither shrinks the other.

On a GPU both follow the models' shapes and the free memory. On a CPU they are fixed, since they decide the order of
sums, and so whether a resumed run repeats bit for bit.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Protocol, TypeVar
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import nn

from rlhf.distributed.sharding import local, master
from rlhf.errors import UserError

T = TypeVar("T")

_CPU_MICRO_BATCH, _CPU_CACHE = 1024, 32768
_CPU_GRADLESS_FACTOR = 3
_SMALLEST, _LARGEST_MICRO_BATCH = 32, 16384  # a larger one would run no faster
_TRAINING_BYTES = 12  # for each trainable weight: its gradient and Adam's two moments

# Shares of the memory that the models leave. The rest is for logits, and for the holes between tensors.
_MICRO_BATCH_SHARE = 0.5
_CACHE_SHARE = 0.7
_LASTING_CACHE_SHARE = 0.3  # a larger cache is freed before each update
_FOLDED_SHARE = 0.25


def free_bytes(device: torch.device) -> int:
    """What is free on the card, and what PyTorch holds there without using it."""
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


@dataclass
class Budget:
    """`holder` is what holds the tokens, for messages. `make_room` frees other memory, and says if there was any."""

    tokens: int
    holder: str
    say: Callable[[str], None] = lambda message: None
    make_room: Callable[[], bool] = lambda: False

    def retry(self, work: Callable[[], T]) -> T:
        """Runs `work`, again with half the budget each time that the GPU runs out of memory."""
        while True:
            try:
                return work()
            except torch.OutOfMemoryError:
                pass  # its traceback holds the tensors of the failed work until this block ends
            if not self.make_room():
                if self.tokens <= _SMALLEST:
                    raise UserError(
                        "out of GPU memory on a single sequence: use LoRA, activation_checkpointing, "
                        "shorter sequences or a smaller model"
                    )
                self.tokens //= 2
                self.say(f"Out of GPU memory: {self.holder} now holds {self.tokens} tokens.")
            torch.cuda.empty_cache()


class CacheOwner(Protocol):
    def free_idle_cache(self) -> bool:
        """Frees its KV cache unless that is in use, and says if it did."""


class Memory:
    """All models of a process share one."""

    def __init__(
        self, device: torch.device, micro_batch: int | None, cache: int | None, say: Callable[[str], None]
    ) -> None:
        self._device, self._say, self._fixed = device, say, device.type == "cpu"
        self._asked_micro_batch, self._asked_cache = micro_batch, cache
        self._models: WeakKeyDictionary[nn.Module, int] = WeakKeyDictionary()
        self._room = 0
        self._caches_last = not self._fixed
        self.cache_owners: WeakSet[CacheOwner] = WeakSet()
        self.micro_batch = Budget(micro_batch or _CPU_MICRO_BATCH, "a micro-batch", say, self._free_caches)

    def add(self, model: nn.Module, token_bytes: int) -> None:
        """Takes note of a model that is now on the device, and needs `token_bytes` for each token of a pass."""
        self._models[model] = token_bytes
        self.measure()

    def measure(self) -> None:
        """Sets the budgets by what is free now."""
        if self._fixed:
            return
        self._room = free_bytes(self._device) - _unallocated(self._models)
        tokens = int(_MICRO_BATCH_SHARE * self._room) // sum(self._models.values())
        self.micro_batch.tokens = self._asked_micro_batch or min(max(tokens, _SMALLEST), _LARGEST_MICRO_BATCH)

    @property
    def gradless_tokens(self) -> int:
        """A pass without gradients stores almost nothing, and a CPU multiplies faster with more rows."""
        roomy = self._fixed and not self._asked_micro_batch
        return self.micro_batch.tokens * (_CPU_GRADLESS_FACTOR if roomy else 1)

    def cache_budget(self, token_bytes: int) -> Budget:
        tokens = _CPU_CACHE if self._fixed else max(int(_CACHE_SHARE * self._room) // token_bytes, _SMALLEST)
        return Budget(self._asked_cache or tokens, "the KV cache", self._say, self.free_idle_caches)

    def can_keep_cache(self, size: int) -> bool:
        """Whether a cache of `size` bytes stays allocated between calls, which keeps its CUDA graphs too."""
        return self._caches_last and size <= _LASTING_CACHE_SHARE * self._room

    def can_fold(self, size: int) -> bool:
        """Whether there is room for `size` bytes of weights with LoRA folded in."""
        return self._fixed or size <= _FOLDED_SHARE * free_bytes(self._device)

    def free_idle_caches(self) -> bool:
        return sum(owner.free_idle_cache() for owner in self.cache_owners) > 0

    def _free_caches(self) -> bool:
        """The caches give way to a pass that needs their memory, now and from now on."""
        freed = self.free_idle_caches()
        self._caches_last &= not freed
        return freed


def _unallocated(models: Iterable[nn.Module]) -> int:
    """Bytes that training will claim before its first step."""
    masters = (master(weight) for model in models for weight in model.parameters() if weight.requires_grad)
    return _TRAINING_BYTES * sum(local(each).numel() for each in masters if each.grad is None)
