"""Checkpoints: tensors in safetensors and the rest in JSON, so that loading one runs no code."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from rlhf.distributed.cluster import Cluster
from rlhf.errors import UserError
from rlhf.runtime.storage import FORMAT, checkpoint_name, new_folder, read_record, remove, saved_checkpoints

State = dict[str, Any]
"""A state_dict: tensors, and values that JSON can hold. That of a run has its "step"."""


def save_checkpoint(folder: Path, state: State, keep: int) -> None:
    for leftover in folder.glob(".step-*"):
        remove(leftover)
    tensors, rest = _apart(state)
    with new_folder(folder / checkpoint_name(state["step"])) as partial:
        save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, partial / "tensors.safetensors")
        (partial / "state.json").write_text(json.dumps({"format": FORMAT, **rest}))
    for old in saved_checkpoints(folder)[:-keep]:
        if {file.name for file in old.iterdir()} <= {"tensors.safetensors", "state.json"}:  # or the user is using it
            remove(old.rename(old.with_name(f".{old.name}.old")))


def load_checkpoint(path: Path, cluster: Cluster) -> State:
    """The main process reads it and hands it round in pieces, so machines need no shared disk."""
    tensors: dict[str, Tensor] = {}

    def outline() -> tuple[State, dict[str, torch.Size]]:
        rest = read_record(path / "state.json")
        try:
            tensors.update(load_file(path / "tensors.safetensors"))
        except (OSError, SafetensorError) as error:
            raise UserError(f"{path} is damaged ({error}): delete it to resume from the checkpoint before") from None
        return rest, {name: tensor.shape for name, tensor in tensors.items()}

    rest, shapes = cluster.on_main(outline)
    tensors = tensors or {name: torch.zeros(shape) for name, shape in shapes.items()}
    cluster.sum_in_place(list(tensors.values()))  # the others add zeros
    return rest | tensors


def _apart(state: State) -> tuple[dict[str, Tensor], State]:
    tensors = {name: value for name, value in state.items() if isinstance(value, Tensor)}
    return tensors, {name: value for name, value in state.items() if name not in tensors}
