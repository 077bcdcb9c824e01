"""Decoding through transformers' `generate`, which keeps whatever state an architecture needs."""

from collections.abc import Sequence
from contextlib import ExitStack
from itertools import count

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig

from rlhf.generation.requests import CompletionOutput, Request, SamplingParams
from rlhf.kernels.attention import padded_rows, send
from rlhf.models import Policy
from rlhf.models.verification import patch


class StockEngine:
    """A step decodes one batch whose cache fits in `most_tokens`. Without `padding`, its prompts have one length.

    `generate` keeps nothing between calls, so each turn reads its whole history.
    """

    def __init__(self, policy: Policy, params: SamplingParams, most_tokens: int, *, padding: bool) -> None:
        self._policy, self._params, self._most_tokens, self._padding = policy, params, most_tokens, padding
        self._waiting: dict[int, Request] = {}
        self._numbers = count()

    @property
    def running(self) -> int:
        return len(self._waiting)

    def add(self, request: Request) -> int:
        self.resume(number := next(self._numbers), request)
        return number

    def resume(self, number: int, request: Request) -> None:
        self._waiting[number] = request

    def release(self, number: int) -> None:
        pass

    def step(self) -> dict[int, CompletionOutput]:
        batch: dict[int, Request] = {}
        for number, request in sorted(self._waiting.items(), key=lambda item: len(item[1].prompt)):
            length, first = len(request.prompt), next(iter(batch.values()), request)
            full = (len(batch) + 1) * (length + request.max_new_tokens) > self._most_tokens
            # A batch decodes up to its largest limit, which could take a longer prompt past the model's context.
            alike = first.max_new_tokens == request.max_new_tokens and (self._padding or len(first.prompt) == length)
            if alike and not (batch and full):
                batch[number] = self._waiting.pop(number)
        return dict(zip(batch, generate(self._policy, list(batch.values()), self._params), strict=True))


def generate(policy: Policy, requests: Sequence[Request], params: SamplingParams) -> list[CompletionOutput]:
    """One batch, padded on the left. Our head samples, and `generate` is told which token to take."""
    model, head, device = policy.model, policy.head, policy.backbone.device
    uniforms = send(padded_rows([request.uniforms() for request in requests]), device)
    width = max(len(request.prompt) for request in requests)
    inputs = send(np.array([(-1,) * (width - len(each.prompt)) + each.prompt for each in requests]), device)
    steps: list[tuple[Tensor, Tensor, Tensor]] = []

    def sample(hidden: Tensor) -> Tensor:
        hidden = hidden[:, -1]
        tokens, logprobs = params.choose(head, hidden, uniforms[:, len(steps)])
        steps.append((tokens, logprobs, hidden[:, : head.width * params.keeps_states].clone()))
        return uniforms.new_zeros(len(tokens), 1, head.vocabulary).scatter_(2, tokens[:, None, None], 1.0)

    string_ends: list[int | None] = [None] * len(requests)

    def at_stop_string(ids: Tensor, *_: object) -> Tensor:
        if params.stop_strings:
            for row, new in enumerate(ids[:, width:].cpu().numpy()):
                string_ends[row] = string_ends[row] or params.stop_strings.end(new, len(new) - 1)
        return torch.tensor([end is not None for end in string_ends], device=device)

    stops = sorted(params.stop_ids) or None
    plain = GenerationConfig(max_new_tokens=uniforms.shape[1], eos_token_id=stops, pad_token_id=0, disable_compile=True)
    with ExitStack() as undo, policy.backbone.with_stock_attention(), policy.backbone.running():
        patch(undo, model, "generation_config", plain)
        patch(undo, model.get_output_embeddings(), "forward", sample)
        model.generate(inputs.clamp(min=0), attention_mask=(inputs >= 0).long(), stopping_criteria=[at_stop_string])
    tokens, logprobs, states = (torch.stack(each, 1) for each in zip(*steps, strict=True))
    outputs = []
    rows = zip(string_ends, tokens.tolist(), logprobs.cpu(), states, strict=True)
    for string_end, ids, row, row_states in rows:
        ids = ids[:string_end]
        end = next((index + 1 for index, token in enumerate(ids) if token in params.stop_ids), len(ids))
        stopped = ids[end - 1] in params.stop_ids or end == string_end
        outputs.append(CompletionOutput(tuple(ids[:end]), stopped, row[:end].clone(), row_states[:end].clone()))
    return outputs
