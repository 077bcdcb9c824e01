"""Checkpoints: tensors in safetensors and the rest in JSON, so that loading one runs no code."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from rlhf.distributed.cluster import Cluster
from rlhf.errors import UserError
from rlhf.runtime.storage import FORMAT, read_record, remove, replacing


@dataclass(frozen=True)
class Checkpoint:
    step: int
    tensors: Mapping[str, Tensor]
    state: Mapping[str, Any]


def saved_checkpoints(folder: Path) -> list[Path]:
    """Oldest first. A checkpoint gets its name only once it is whole."""
    return sorted(folder.glob("step-" + "[0-9]" * 8))


def save_checkpoint(folder: Path, checkpoint: Checkpoint, keep: int) -> None:
    for leftover in folder.glob(".step-*"):
        remove(leftover)
    with replacing(folder / f"step-{checkpoint.step:08d}") as partial:
        partial.mkdir()
        save_file(
            {name: tensor.contiguous() for name, tensor in checkpoint.tensors.items()}, partial / "tensors.safetensors"
        )
        (partial / "state.json").write_text(json.dumps({"format": FORMAT, "step": checkpoint.step, **checkpoint.state}))
    for old in saved_checkpoints(folder)[:-keep]:
        if {file.name for file in old.iterdir()} <= {"tensors.safetensors", "state.json"}:  # or the user is using it
            remove(old.rename(old.with_name(f".{old.name}.old")))


def newest_checkpoint(folder: Path, cluster: Cluster) -> Checkpoint | None:
    """The main process reads it and hands it round in pieces, so machines need no shared disk."""
    tensors: dict[str, Tensor] = {}

    def outline() -> tuple[Mapping[str, Any], dict[str, torch.Size]] | None:
        for checkpoint in map(_load, saved_checkpoints(folder)[-1:]):
            tensors.update(checkpoint.tensors)
            return checkpoint.state, {name: tensor.shape for name, tensor in tensors.items()}
        return None

    if (found := cluster.on_main(outline)) is None:
        return None
    state, shapes = found
    tensors = tensors or {name: torch.zeros(shape) for name, shape in shapes.items()}
    cluster.sum_in_place(list(tensors.values()))  # the others add zeros
    return Checkpoint(state["step"], tensors, state)


def _load(path: Path) -> Checkpoint:
    state = read_record(path / "state.json")
    try:
        return Checkpoint(state["step"], load_file(path / "tensors.safetensors"), state)
    except (OSError, SafetensorError) as error:
        raise UserError(f"{path} is damaged ({error}): delete it to resume from the checkpoint before") from None
