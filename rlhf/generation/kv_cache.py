"""The KV cache: a pool of token slots that is allocated once. Sequences with a common prefix list the same slots."""

import numpy as np
import torch
from torch import Tensor

from rlhf.kernels.attention import Layer

SCRATCH = 0  # the slot that padding rows write to


class KVCache:
    def __init__(self, slots: int) -> None:
        self.layers: dict[int, tuple[Tensor, Tensor]] = {}
        self._users = np.zeros(slots + 1, np.int32)
        self._users[SCRATCH] = 1

    @property
    def free(self) -> int:
        return int(np.count_nonzero(self._users == 0))

    @property
    def token_bytes(self) -> int:
        return sum(pool[0].nbytes for pools in self.layers.values() for pool in pools)

    def free_slots(self, count: int) -> np.ndarray:
        return np.flatnonzero(self._users == 0)[:count]

    def hold(self, slots: np.ndarray) -> None:
        self._users[slots] += 1

    def release(self, slots: np.ndarray) -> None:
        """A slot is free once the last sequence that lists it has let go."""
        self._users[slots] -= 1

    def write(self, layer: Layer, slots: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Stores [tokens, heads, size]. Returns all of the layer's keys and values, [slots, heads, size]."""
        if layer.index not in self.layers:  # only the model's first pass shows each layer's shape
            with torch.inference_mode(False):
                shapes = [(len(self._users), *each.shape[1:]) for each in (keys, values)]
                self.layers[layer.index] = keys.new_empty(shapes[0]), values.new_empty(shapes[1])
        all_keys, all_values = self.layers[layer.index]
        return all_keys.index_copy_(0, slots, keys), all_values.index_copy_(0, slots, values)
