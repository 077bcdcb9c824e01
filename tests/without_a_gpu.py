"""Stand-ins that let a CPU take the GPU's path through the engine."""

from functools import partial
from itertools import pairwise

import torch

from rlhf.kernels import compiler, private
from rlhf.models import Compute


def flash_attention(states, bounds, longest, scale, window):
    """What flash attention documents: the mask aligns at the bottom right, and the window counts the query's key."""
    (queries, keys, values), results = states, []
    spans = [[slice(*ends) for ends in pairwise(each.tolist())] for each in bounds]
    assert all(each.dtype == torch.int32 for each in bounds)
    assert longest == tuple(max(span.stop - span.start for span in each) for each in spans)
    for own, seen in zip(*spans, strict=True):
        query, key, value = (each.transpose(0, 1)[None] for each in (queries[own], keys[seen], values[seen]))
        behind = torch.arange(key.shape[2])[-query.shape[2] :, None] - torch.arange(key.shape[2])
        mask = (behind >= 0) & (behind < (window or key.shape[2]))
        mixed = torch.nn.functional.scaled_dot_product_attention(query, key, value, mask, scale=scale, enable_gqa=True)
        results.append(mixed[0].transpose(0, 1))
    return torch.cat(results)


def take_the_gpus_path(monkeypatch, backend="aot_eager"):
    """Kernels are traced whole and run op by op, Triton is interpreted, and only the CUDA graph is missing."""
    monkeypatch.setattr(Compute, "on_gpu", True)
    monkeypatch.setattr(private, "flash_attention", flash_attention)
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend, fullgraph=True))
    monkeypatch.setattr(compiler, "_compiled", compiler.cache(compiler._compiled.__wrapped__))
    torch.compiler.reset()
