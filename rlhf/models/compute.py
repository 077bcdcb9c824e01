"""Where and how a process runs its models."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import torch
from torch.distributed.device_mesh import DeviceMesh

from rlhf.kernels.matmul import has_bf16
from rlhf.models.memory import Budget, Memory

_WORTH_BF16 = 256  # hidden size


@dataclass(frozen=True)
class Compute:
    """Token counts left at None follow the device's memory. `say` tells the user what was changed to keep going."""

    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    micro_batch_tokens: int | None = None
    kv_cache_tokens: int | None = None
    activation_checkpointing: bool = False
    speedups: bool = True
    trust_remote_code: bool = False
    mesh: DeviceMesh | None = None  # the processes that trainable weights are sharded over
    say: Callable[[str], None] = field(default=lambda message: None, repr=False)

    @cached_property
    def memory(self) -> Memory:
        return Memory(self.device, self.micro_batch_tokens, self.kv_cache_tokens, self.say)

    @property
    def budget(self) -> Budget:
        """The tokens of a micro-batch."""
        return self.memory.micro_batch

    @property
    def on_gpu(self) -> bool:
        return self.device.type != "cpu"

    def tries_bf16(self, config: Any) -> bool:
        """Whether a model runs in bf16 if it proves accurate enough."""
        wide = getattr(config.get_text_config(), "hidden_size", 0) >= _WORTH_BF16
        return self.precision == "bf16" or (self.precision == "auto" and wide and has_bf16(self.device))
