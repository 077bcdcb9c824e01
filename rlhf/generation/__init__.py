"""Samples completions from a policy: the KV cache, the scheduler and the decode step."""

from rlhf.generation.sampler import CompletionOutput, Sampler

__all__ = ["CompletionOutput", "Sampler"]
