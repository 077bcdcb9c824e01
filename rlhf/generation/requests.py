"""What goes into generation, and what comes out."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from rlhf.data.examples import Ids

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


@dataclass(frozen=True)
class CompletionOutput:
    """Sampled ids, with the stop token if there was one. Tensors have a row for each id."""

    ids: Ids
    stopped: bool
    logprobs: Tensor  # on the CPU
    states: Tensor  # the hidden state that each id was sampled from; of width 0 unless states are kept
