"""Trainable weights under FSDP2: each process holds a shard of their fp32 masters, gradients and Adam's state.

The model that computes stays whole on each process, with its matrices in the compute type. So sampling and forward
passes involve no other process. FSDP2 sums gradients into the masters' shards during each backward pass, and gathers
the masters after each update, one unit at a time.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, fully_shard, share_comm_ctx
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

from rlhf.distributed import gloo

UNIT_SIZE = 2**23  # weights in a unit, unless one matrix has more

Write = Callable[[Tensor, Tensor], object]
"""Rounds a whole master into the weight that it stands behind."""


class _Masters(nn.Module):
    """What FSDP2 wraps. Its hooks around a pass through this module do the exchanges."""

    def __init__(self, weights: Sequence[Tensor]) -> None:
        super().__init__()
        self.values = nn.ParameterList(weight.detach().to(torch.float32, copy=True) for weight in weights)

    def forward(self, token: Tensor) -> Tensor:
        return token.clone()


class Unit:
    """Some neighbouring `weights` of a model, and their sharded `masters`.

    FSDP2 is left to believe that the masters are gathered, since it would otherwise gather them for each backward pass.
    Their whole copies have no storage meanwhile, and only carry gradients.
    """

    def __init__(self, weights: Sequence[nn.Parameter], mesh: DeviceMesh, write: Write, scratch: gloo.Scratch) -> None:
        self.weights, self._write = weights, write
        self._kept: dict[Tensor, Tensor] = {}
        self.module = cast(Any, fully_shard(_Masters(weights), mesh=mesh, reshard_after_forward=False))
        self.module.set_reshard_after_backward(False)
        self.module.set_gradient_divide_factor(1.0)  # terms are weighted by global counts already
        self.module.set_force_sum_reduction_for_comms(True)
        if mesh.device_type == "cpu" and mesh.size() > 1:
            self.module.set_custom_all_gather(gloo.AllGather(scratch))
            self.module.set_custom_reduce_scatter(gloo.ReduceScatter(scratch))
        self.masters: list[nn.Parameter] = list(self.module.parameters())
        for weight, sharded in zip(weights, self.masters, strict=True):
            weight.grad_dtype = torch.float32
            vars(weight)["master"], vars(sharded)["unit"] = sharded, self
        self._run_hooks()
        self._free()

    @torch.no_grad()
    def refresh(self) -> None:
        self.module.reshard()
        self.module.unshard()
        for whole, weight in zip(self.module.parameters(), self.weights, strict=True):
            self._write(whole.detach(), weight)
        self._free()

    def reduce(self, *, is_last: bool) -> None:
        """Adds all processes' gradients to the masters', and frees them. On a GPU only the last unit waits for that."""
        for weight in self.weights:
            dense = torch.zeros_like(weight, dtype=torch.float32) if weight.grad is None else weight.grad.to_dense()
            weight.grad = dense
        if dense.is_cuda:  # memory has to run out here, where this can be called again, and not inside the exchange
            dense.new_empty(2 * sum(weight.numel() for weight in self.weights))
        del dense
        for whole, weight in zip(self.module.parameters(), self.weights, strict=True):
            whole.grad, weight.grad = weight.grad, None
        self.module.set_is_last_backward(is_last)
        try:
            self._run_hooks()
        except torch.OutOfMemoryError as error:
            raise RuntimeError("out of GPU memory while gradients were summed: lower micro_batch_tokens") from error
        self.clear_gradients()

    def keep_gradient(self, weight: Tensor) -> None:
        """Its whole gradient stays allocated between passes."""
        weight.grad = self._kept[weight] = torch.zeros_like(weight, dtype=torch.float32)

    def clear_gradients(self) -> None:
        for weight in self.weights:
            weight.grad = self._kept[weight].zero_() if weight in self._kept else None

    @torch.enable_grad()
    def _run_hooks(self) -> None:
        self.module(torch.zeros((), device=self.weights[0].device, requires_grad=True)).backward()

    def _free(self) -> None:
        for whole in self.module.parameters():
            whole.untyped_storage().resize_(0)


def shard(weights: Sequence[nn.Parameter], mesh: DeviceMesh, write: Write) -> None:
    """Gives each of the `weights` a master. All processes call this together."""
    scratch = gloo.Scratch()
    for part in _parts(weights):
        Unit(part, mesh, write, scratch)
    # A CPU's heap seldom has a hole left for the embeddings' or the head's gradient, and would grow with each pass.
    largest = max((weight.numel() for weight in weights), default=0)
    if mesh.device_type == "cpu" and largest > UNIT_SIZE:
        tables = [weight for weight in weights if weight.numel() == largest]
        for table in {tables[0], tables[-1]}:
            units_of([master(table)])[0].keep_gradient(table)


def _parts(weights: Iterable[nn.Parameter]) -> Iterator[list[nn.Parameter]]:
    part: list[nn.Parameter] = []
    for weight in weights:
        if part and sum(each.numel() for each in (*part, weight)) > UNIT_SIZE:
            yield part
            part = []
        part.append(weight)
    if part:
        yield part


def master(weight: Tensor) -> nn.Parameter:
    """What the optimizer changes: the weight's sharded master, or else the weight itself."""
    return cast(nn.Parameter, vars(weight).get("master", weight))


def units_of(masters: Iterable[Tensor]) -> list[Unit]:
    return list(dict.fromkeys(vars(each)["unit"] for each in masters if is_sharded(each)))


def share_streams(units: Sequence[Unit]) -> None:
    """Each unit's exchange then frees the buffer of the one before."""
    share_comm_ctx([cast(FSDPModule, unit.module) for unit in units])


def refresh(masters: Iterable[Tensor]) -> None:
    """Brings a model up to date with those of its `masters` that are sharded. All processes call this together."""
    for unit in units_of(masters):
        unit.refresh()


def is_sharded(tensor: Tensor) -> bool:
    return isinstance(tensor, DTensor)


def local(tensor: Tensor) -> Tensor:
    """This process's part."""
    return cast(DTensor, tensor.detach()).to_local() if isinstance(tensor, DTensor) else tensor


def local_like(value: Tensor, like: Tensor) -> Tensor:
    """The part of `value`, whole or sharded, that this process holds of `like`. No other process takes part."""
    if isinstance(like, DTensor) and not isinstance(value, DTensor):
        value = distribute_tensor(value.detach(), like.device_mesh, like.placements, src_data_rank=None)
    return local(value)


@torch.no_grad()
def assign(live: Tensor, value: Tensor) -> None:
    """Copies `value`, whole or sharded, to `live`. Only a whole `live` needs the other processes for a sharded one."""
    local(live).copy_(local_like(value, live) if is_sharded(live) else gathered(value))


def scattered(value: Tensor, mesh: DeviceMesh) -> Tensor:
    """The main process's `value` in shards, or if it is a scalar whole. All processes call this together."""
    spread = distribute_tensor(value, mesh, [Shard(0) if value.dim() else Replicate()])
    return spread if value.dim() else spread.to_local()


def gathered(tensor: Tensor) -> Tensor:
    """The whole tensor. If it is sharded, all processes call this together."""
    if isinstance(tensor, DTensor):
        return cast(DTensor, tensor.to(tensor.device_mesh.device_type)).full_tensor()
    return tensor
