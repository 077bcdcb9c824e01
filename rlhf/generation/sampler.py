"""Samples replies from the model's own distribution: no top-k, no penalties, whatever its config says."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig

from rlhf.data.examples import Ids
from rlhf.models.backbone import Backbone
from rlhf.models.cache import LaneCache, Prefill, lane_width
from rlhf.models.head import Head
from rlhf.models.policy import Policy

Seed = int | Sequence[int]

_CACHE_PER_BUDGET = 32  # a cached token takes far less memory than one held for a backward pass


@dataclass(frozen=True)
class CompletionOutput:
    """Sampled ids, with the stop token if there was one. Tensors have a row for each id."""

    ids: Ids
    stopped: bool
    logprobs: Tensor
    states: Tensor  # the hidden state that each id was drawn from


@dataclass(frozen=True)
class _Sampling:
    model: Any
    backbone: Backbone
    head: Head
    stop_ids: frozenset[int]
    max_new_tokens: int
    temperature: float

    @torch.no_grad()
    def __call__(self, prompts: Sequence[Ids], seeds: Sequence[Seed]) -> list[CompletionOutput]:
        """A reply depends on its prompt and seed alone, not on the batch or process that it ran in."""
        uniforms = [1 - np.random.default_rng(seed).random(self.max_new_tokens, np.float32) for seed in seeds]
        decode = self._decode_stock if self.backbone.fallback_reason else self._decode
        replies: dict[int, CompletionOutput] = {}
        for rows in self._batches(prompts):
            numbers = torch.from_numpy(np.stack([uniforms[row] for row in rows])).to(self.backbone.device)
            replies |= zip(rows, decode([prompts[row] for row in rows], numbers), strict=True)
        return [replies[row] for row in range(len(prompts))]

    def _batches(self, prompts: Sequence[Ids]) -> Iterator[list[int]]:
        """Rows whose cache fits in memory. The stock path takes one length at a time, and so needs no padding."""
        batch: list[int] = []
        lanes = 0
        order = sorted(range(len(prompts)), key=lambda row: (len(prompts[row]), prompts[row]))
        for prompt, same in groupby(order, key=prompts.__getitem__):
            rows, width = (
                list(same),
                1 if self.backbone.fallback_reason else lane_width(len(prompt), self.max_new_tokens),
            )
            for lane in (rows[start : start + width] for start in range(0, len(rows), width)):
                tokens = (lanes + 1) * len(prompt) + (len(batch) + len(lane)) * self.max_new_tokens
                full = tokens > _CACHE_PER_BUDGET * self.backbone.budget.tokens
                if batch and (full or (self.backbone.fallback_reason and len(prompts[batch[0]]) != len(prompt))):
                    yield batch
                    batch, lanes = [], 0
                batch, lanes = batch + lane, lanes + 1
        if batch:
            yield batch

    def _decode(self, prompts: list[Ids], uniforms: Tensor) -> list[CompletionOutput]:
        hidden, cache = self._prefill(prompts)
        tokens, logprobs = torch.zeros_like(uniforms, dtype=torch.long), torch.zeros_like(uniforms)
        states = hidden.new_zeros(*uniforms.shape, hidden.shape[1])
        starts = torch.tensor([len(prompt) for prompt in prompts], device=uniforms.device)
        rows = list(range(len(prompts)))
        with self._fixed_weights(), torch.inference_mode():
            for step in range(self.max_new_tokens):
                going = torch.tensor(rows, device=uniforms.device)
                drawn, logprobs[going, step] = self.head.sample(hidden, uniforms[going, step], self.temperature)
                tokens[going, step], states[going, step] = drawn, hidden
                rows = [row for row, token in zip(rows, drawn.tolist(), strict=True) if token not in self.stop_ids]
                if not rows or step + 1 == self.max_new_tokens:
                    break
                positions = starts[rows] + step
                cache.advance(rows, positions)
                hidden = self.backbone.run(tokens[rows, step], positions, cache)
        return [self._reply(*row) for row in zip(tokens.tolist(), logprobs.cpu(), states, strict=True)]

    def _prefill(self, prompts: list[Ids]) -> tuple[Tensor, LaneCache]:
        """Runs each distinct prompt once. Returns every row's last state, [rows, hidden], and the cache."""
        distinct = list(dict.fromkeys(prompts))
        prefills, last_states = [], []
        numbers: dict[Ids, int] = {}
        for batch in self.backbone.micro_batches([[prompt] for prompt in distinct]):
            prefill = Prefill([distinct[index] for index in batch], self.backbone.device, self.backbone.mode.dtype)
            prefills.append(prefill)
            last_states.append(self.backbone.packed(prefill, [[-1]] * len(batch)))
            numbers |= {distinct[index]: len(numbers) + place for place, index in enumerate(batch)}
        prompt_of_row = [numbers[prompt] for prompt in prompts]
        width = lane_width(max(map(len, distinct)), self.max_new_tokens)
        return torch.cat(last_states)[prompt_of_row], LaneCache(prefills, prompt_of_row, width)

    @contextmanager
    def _fixed_weights(self) -> Iterator[None]:
        try:
            for layer in self.backbone.projections:
                layer.fix(True)
            yield
        finally:
            for layer in self.backbone.projections:
                layer.fix(False)

    def _decode_stock(self, prompts: list[Ids], uniforms: Tensor) -> list[CompletionOutput]:
        """`generate` keeps whatever state the architecture needs, and is told which token to take."""
        logprobs: list[Tensor] = []
        states: list[Tensor] = []

        def choose(sequences: Tensor, logits: Tensor) -> Tensor:
            tokens, drawn = self.head.sample(states[-1], uniforms[:, len(logprobs)], self.temperature)
            logprobs.append(drawn)
            return torch.full_like(logits, -torch.inf).scatter_(1, tokens[:, None], 0.0)

        def keep_state(module: Any, inputs: tuple[Tensor, ...]) -> None:
            states.append(inputs[0][:, -1].clone())

        inputs = torch.tensor(prompts, device=uniforms.device)
        plain = GenerationConfig(
            max_new_tokens=self.max_new_tokens, eos_token_id=sorted(self.stop_ids) or None, pad_token_id=0
        )
        declared, self.model.generation_config = self.model.generation_config, plain
        try:
            with self.backbone.autocast(), self.model.get_output_embeddings().register_forward_pre_hook(keep_state):
                output = self.model.generate(inputs, attention_mask=torch.ones_like(inputs), logits_processor=[choose])
        finally:
            self.model.generation_config = declared
        rows = output[:, inputs.shape[1] :].tolist(), torch.stack(logprobs, 1).cpu(), torch.stack(states, 1)
        return [self._reply(*row) for row in zip(*rows, strict=True)]

    def _reply(self, tokens: list[int], logprobs: Tensor, states: Tensor) -> CompletionOutput:
        length = next((index + 1 for index, token in enumerate(tokens) if token in self.stop_ids), len(tokens))
        stopped = tokens[length - 1] in self.stop_ids
        return CompletionOutput(tuple(tokens[:length]), stopped, logprobs[:length].clone(), states[:length].clone())


class Sampler:
    """`keeps_states` is for a critic that reads the policy's hidden states."""

    def __init__(self, policy: Policy, *, keeps_states: bool = False) -> None:
        self.policy = policy

    def sample(
        self, prompts: Sequence[Ids], seeds: Sequence[Seed], *, max_new_tokens: int, temperature: float = 1.0
    ) -> list[CompletionOutput]:
        """One completion for each prompt and seed. Repeat a prompt to sample it several times at little cost."""
        p = self.policy
        sampling = _Sampling(p.model, p.backbone, p.head, p.codec.stop_ids, max_new_tokens, temperature)
        return p.backbone.budget.retry(lambda: sampling(prompts, seeds))
