"""Samples completions from a policy: the KV cache, the scheduler and the decode step."""

from rlhf.generation.requests import CompletionOutput
from rlhf.generation.sampler import Sampler

__all__ = ["CompletionOutput", "Sampler"]
