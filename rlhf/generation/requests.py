"""What goes into generation, and what comes out."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from rlhf.data.examples import Ids
from rlhf.generation.stop_strings import StopStrings
from rlhf.models.head import Head

Seed = int | Sequence[int]


@dataclass(frozen=True)
class Request:
    prompt: Ids
    seed: Seed
    max_new_tokens: int

    def uniforms(self) -> np.ndarray:
        """A number in (0, 1] for each new token. With the prompt and the weights, they decide the completion."""
        return 1 - np.random.default_rng(self.seed).random(self.max_new_tokens, np.float32)


@dataclass(frozen=True)
class SamplingParams:
    """`keeps_states` is for a critic that reads the policy's hidden states."""

    temperature: float
    stop_ids: frozenset[int]
    keeps_states: bool = False
    greedy: bool = False
    stop_strings: StopStrings | None = None

    def choose(self, head: Head, hidden: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
        """A token for each row of `hidden`, and its log-probability. That of a greedy choice is at temperature 1."""
        if not self.greedy:
            return head.sample(hidden, uniforms, self.temperature)
        best = [head.logits(hidden[tile], 1.0).log_softmax(-1).max(-1) for tile in head.tiles(len(hidden))]
        return torch.cat([each.indices for each in best]), torch.cat([each.values for each in best])


@dataclass(frozen=True)
class CompletionOutput:
    """Sampled ids, with the stop token if there was one. Tensors have a row for each id."""

    ids: Ids
    stopped: bool  # by a stop token or a stop string
    logprobs: Tensor  # on the CPU
    states: Tensor  # the hidden state that each id was sampled from; of width 0 unless states are kept
