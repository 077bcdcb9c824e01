"""Checkpoints: tensors in safetensors and the rest in JSON, so that loading one runs no code.

A checkpoint holds whole tensors, however its run was sharded. Only the main process reads and writes it, so machines
need no shared disk.
"""

import json
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from rlhf.distributed import sharding
from rlhf.distributed.cluster import Cluster
from rlhf.errors import UserError
from rlhf.runtime import allocator
from rlhf.runtime.storage import FORMAT, checkpoint_name, new_folder, read_record, remove, saved_checkpoints

State = dict[str, Any]
"""A state_dict: fp32 tensors, and values that JSON can hold. That of a run has its "step"."""

_TENSORS, _REST = "tensors.safetensors", "state.json"


def save_checkpoint(folder: Path, state: State, keep: int, cluster: Cluster) -> None:
    tensors, rest = _apart(state)
    wholes = map(sharding.gathered, tensors.values())

    def write() -> None:
        for leftover in folder.glob(".step-*"):
            remove(leftover)
        with new_folder(folder / checkpoint_name(state["step"])) as partial:
            if cluster.mesh is None:
                save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, partial / _TENSORS)
            else:
                _save_in_turn(tensors, wholes, partial / _TENSORS)
            (partial / _REST).write_text(json.dumps({"format": FORMAT, **rest}))
        for old in saved_checkpoints(folder)[:-keep]:
            if {file.name for file in old.iterdir()} <= {_TENSORS, _REST}:  # or the user is using it
                remove(old.rename(old.with_name(f".{old.name}.old")))

    def take_part() -> list[None]:
        try:
            if cluster.is_main:
                write()
        finally:
            deque(wholes, maxlen=0)  # every process makes every exchange, though the disk is full
        return []

    with nullcontext() if cluster.mesh is None else allocator.whole_models():  # or gathering would grow the heap
        cluster.together(take_part)


def _save_in_turn(tensors: Mapping[str, Tensor], wholes: Iterator[Tensor], path: Path) -> None:
    """As `save_file`, which would need all the whole tensors at once."""
    header, end = {}, 0
    for name, tensor in tensors.items():
        start, end = end, end + tensor.numel() * torch.float32.itemsize
        header[name] = {"dtype": "F32", "shape": list(tensor.shape), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for whole in wholes:
            file.write(whole.to("cpu", torch.float32).contiguous().view(-1).numpy().data)


def load_checkpoint(path: Path, cluster: Cluster, into: Mapping[str, Tensor] | None = None) -> State:
    """A sharded run gets shards. Those that match one of `into` are written there, and need no memory of their own."""
    rest, shapes = cluster.on_main(lambda: (read_record(path / _REST), _shapes(path)))
    if cluster.mesh is None or rest["format"] == 1:  # whose migration reads whole tensors
        tensors = load_file(path / _TENSORS) if cluster.is_main else {n: torch.zeros(s) for n, s in shapes.items()}
        cluster.sum_in_place([tensors[name] for name in shapes])  # the others add zeros
        return rest | tensors
    with safe_open(path / _TENSORS, "pt", backend="pread") if cluster.is_main else nullcontext() as file:
        for name, shape in shapes.items():
            value = sharding.scattered(file.get_tensor(name) if file else torch.empty(shape), cluster.mesh)
            live = (into or {}).get(name)
            if live is not None and live.shape == value.shape:
                sharding.assign(live, value)
                rest[name] = live
            else:
                rest[name] = value.to("cpu")
    return rest


def _shapes(path: Path) -> dict[str, list[int]]:
    try:
        with safe_open(path / _TENSORS, "pt", backend="pread") as file:
            return {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
    except (OSError, SafetensorError) as error:
        raise UserError(f"{path} is damaged ({error}): delete it to resume from the checkpoint before") from None


def _apart(state: State) -> tuple[dict[str, Tensor], State]:
    tensors = {name: value for name, value in state.items() if isinstance(value, Tensor)}
    return tensors, {name: value for name, value in state.items() if name not in tensors}
