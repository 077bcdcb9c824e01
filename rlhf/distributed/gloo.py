"""FSDP2's two exchanges on a CPU, in place. Gloo's own copy their whole buffers, and take three times as long."""

import math
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor


class Scratch:
    """The buffers of one exchange at a time. Allocated afresh for each, they would riddle the heap with holes."""

    def __init__(self) -> None:
        self._buffers = [torch.empty(0, dtype=torch.float32) for _ in range(2)]  # FSDP2 needs each to start a storage
        self._taken = 0

    def take(self, count: int) -> Tensor:
        if len(self._buffers[self._taken]) < count:
            self._buffers[self._taken] = torch.empty(count, dtype=torch.float32)
        self._taken += 1
        return self._buffers[self._taken - 1][:count]

    def release(self) -> None:
        self._taken = 0


class _Exchange:
    def __init__(self, scratch: Scratch) -> None:
        self._scratch = scratch

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return self._scratch.take(math.prod(size)).view(*size)


class AllGather(_Exchange):
    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: dist.ProcessGroup, **_: object) -> None:
        parts = output_tensor.chunk(group.size())
        parts[group.rank()].copy_(input_tensor)
        for rank, part in enumerate(parts):
            dist.broadcast(part, group=group, group_src=rank)
        self._scratch.release()


class ReduceScatter(_Exchange):
    """Sums, and overwrites its input."""

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: dist.ProcessGroup, **_: object) -> None:
        rank, size, parts = group.rank(), group.size(), input_tensor.chunk(group.size())
        output_tensor.copy_(parts[rank])
        for distance in range(1, size):
            ahead, behind = (rank + distance) % size, (rank - distance) % size
            sending = dist.isend(parts[ahead], group=group, group_dst=ahead)
            dist.recv(parts[rank], group=group, group_src=behind)
            output_tensor += parts[rank]
            assert sending
            sending.wait()
        self._scratch.release()
