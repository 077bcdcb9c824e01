"""Decoding through transformers' `generate`, which keeps whatever state an architecture needs."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig

from rlhf.generation.requests import CompletionOutput, Request, SamplingParams
from rlhf.kernels.attention import padded_rows, send
from rlhf.models import Policy
from rlhf.models.verification import patch


def batches(requests: Sequence[Request], most_tokens: int, *, padding: bool) -> Iterator[list[int]]:
    """Positions of requests whose cache fits in memory. Without `padding`, a batch's prompts have one length."""
    batch: list[int] = []
    for index in sorted(range(len(requests)), key=lambda index: len(requests[index].prompt)):
        length = len(requests[index].prompt)
        full = (len(batch) + 1) * (length + requests[index].max_new_tokens) > most_tokens
        if batch and (full or not (padding or len(requests[batch[0]].prompt) == length)):
            yield batch
            batch = []
        batch.append(index)
    if batch:
        yield batch


def generate(policy: Policy, requests: Sequence[Request], params: SamplingParams) -> list[CompletionOutput]:
    """One batch, padded on the left. Our head samples, and `generate` is told which token to take."""
    model, head, device = policy.model, policy.head, policy.backbone.device
    uniforms = send(padded_rows([request.uniforms() for request in requests]), device)
    width = max(len(request.prompt) for request in requests)
    inputs = send(np.array([(-1,) * (width - len(each.prompt)) + each.prompt for each in requests]), device)
    steps: list[tuple[Tensor, Tensor, Tensor]] = []

    def sample(hidden: Tensor) -> Tensor:
        hidden = hidden[:, -1]
        tokens, logprobs = head.sample(hidden, uniforms[:, len(steps)], params.temperature)
        steps.append((tokens, logprobs, hidden[:, : head.width * params.keeps_states].clone()))
        return uniforms.new_zeros(len(tokens), 1, head.vocabulary).scatter_(2, tokens[:, None, None], 1.0)

    stops = sorted(params.stop_ids) or None
    plain = GenerationConfig(max_new_tokens=uniforms.shape[1], eos_token_id=stops, pad_token_id=0, disable_compile=True)
    with ExitStack() as undo, policy.backbone.with_stock_attention(), policy.backbone.running():
        patch(undo, model, "generation_config", plain)
        patch(undo, model.get_output_embeddings(), "forward", sample)
        model.generate(inputs.clamp(min=0), attention_mask=(inputs >= 0).long())
    tokens, logprobs, states = (torch.stack(each, 1) for each in zip(*steps, strict=True))
    outputs = []
    for request, ids, row, row_states in zip(requests, tokens.tolist(), logprobs.cpu(), states, strict=True):
        ids = ids[: request.max_new_tokens]
        end = next((index + 1 for index, token in enumerate(ids) if token in params.stop_ids), len(ids))
        stopped = ids[end - 1] in params.stop_ids
        outputs.append(CompletionOutput(tuple(ids[:end]), stopped, row[:end].clone(), row_states[:end].clone()))
    return outputs
