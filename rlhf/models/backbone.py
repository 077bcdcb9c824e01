"""A transformers model without its head: sequences in, hidden states out, by the fastest exact path."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from rlhf.core.masked import length_mask
from rlhf.data.examples import Ids
from rlhf.models import attention, private, probe
from rlhf.models.batching import micro_batches
from rlhf.models.cache import Prefill
from rlhf.models.elementwise import install_elementwise
from rlhf.models.loading import Compute, context_length
from rlhf.models.packing import Pack
from rlhf.models.products import has_bf16
from rlhf.models.projection import Mode, install_projections
from rlhf.models.pruning import install_pruning
from rlhf.runtime import allocator
from rlhf.runtime.cluster import Cluster

T = TypeVar("T")

_EXACT = 2e-3  # relative error of the packed path in fp32
_CLOSE = 0.04  # relative error of bf16, beyond which `auto` stays in fp32
_WORTH_BF16 = 256  # hidden size


class Backbone:
    """`fallback_reason` says why the model runs on the stock padded path, and is empty on the packed one."""

    def __init__(self, model: Any, tokenizer: Any, compute: Compute) -> None:
        self.body, self.config = model.base_model, model.config.get_text_config()
        self.device, self.budget, self.mode = compute.device, compute.budget, Mode()
        self.context = context_length(self.config, tokenizer)
        self.probe = probe.probe_sequences(tokenizer, self.context)
        self.fallback_reason = "not probed yet"
        if self.device.type == "cuda":  # cuDNN's attention is planned anew for each shape, and few shapes here recur
            torch.backends.cuda.enable_cudnn_sdp(False)
        if getattr(self.config, "attn_logit_softcapping", None):
            model.set_attn_implementation("eager")  # the default kernel leaves the cap out

        with torch.no_grad(), probe.short_window(self.config), self.without_adapter():
            expected = self._probe_states()
            self._try_packing(model, expected)
            installed = install_projections(self.body, self.mode, exclusive=not self.fallback_reason)
            install_elementwise(self.body, self.mode, installed)
            if not self.fallback_reason:
                install_pruning(self.body, lambda: self._last_states_agree(expected))
            self.projections = list(dict.fromkeys(installed.values()))
            self.layers = [layer for projection in self.projections for layer in projection.layers]
            self._choose_precision(compute, expected)
        if not self.fallback_reason:
            self._windows = attention.sliding_windows(self.config)
        elif self.device.type == "cpu" and self.mode.dtype == torch.bfloat16 and self.context <= attention.PLAIN_KEYS:
            model.set_attn_implementation("eager")
        if compute.activation_checkpointing:
            for layer in self.body.modules():
                if isinstance(layer, GradientCheckpointingLayer):
                    layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
        self._shrink(model)
        allocator.for_running()

    def _probe_states(self) -> Tensor:
        return self.hidden(self.probe, [range(len(ids)) for ids in self.probe])

    def _last_states_agree(self, expected: Tensor) -> bool:
        ends = np.cumsum([len(ids) for ids in self.probe]) - 1
        states = self.hidden(self.probe, [[len(ids) - 1] for ids in self.probe])
        return probe.relative_error(states, expected[ends]) <= _EXACT

    def _try_packing(self, model: Any, expected: Tensor) -> None:
        stock = private.attention_name(model.config)
        try:
            self._windows = attention.sliding_windows(self.config)
            model.set_attn_implementation(attention.NAME)
            if private.attention_name(model.config) != attention.NAME:
                raise NotImplementedError("an attention of its own")
            self.fallback_reason = ""
            pack = (Prefill if model.can_generate() else Pack)(self.probe, self.device, self.mode.dtype)
            if probe.relative_error(self.packed(pack, [range(len(ids)) for ids in self.probe]), expected) > _EXACT:
                raise NotImplementedError("layers that give other results when packed")
        except Exception as error:  # an unforeseen architecture can fail in any way
            self.fallback_reason = (
                str(error) if isinstance(error, NotImplementedError) else "layers that cannot be packed"
            )
            model.set_attn_implementation(stock)

    def _choose_precision(self, compute: Compute, expected: Tensor) -> None:
        worthwhile = has_bf16(self.device) and expected.shape[-1] >= _WORTH_BF16
        if compute.precision == "bf16" or (compute.precision == "auto" and worthwhile):
            self.mode.dtype = torch.bfloat16
        error = probe.relative_error(self._probe_states(), expected)  # this pass also shows which layers are used
        if compute.precision == "auto" and error > _CLOSE:
            self.mode.dtype = torch.float32
            self._probe_states()  # turns the frozen weights back, since some layers go by their type

    def hidden(self, sequences: Sequence[Ids], positions: Sequence[Sequence[int]]) -> Tensor:
        """[all positions, hidden]: the final states at `positions[i]` of `sequences[i]`, in one pass."""
        if self.fallback_reason:
            inputs = self.padded(sequences)
            with self.autocast():
                states = self.body(**inputs).last_hidden_state
            paths = list(np.arange(states.shape[:2].numel()).reshape(states.shape[:2]))
            return states.flatten(0, 1).index_select(0, torch.from_numpy(_slots(paths, positions)).to(self.device))
        return self.packed(Pack(sequences, self.device, self.mode.dtype), positions)

    def packed(self, pack: Pack, positions: Sequence[Sequence[int]]) -> Tensor:
        """The same for sequences that are already packed."""
        slots = _slots(pack.paths, positions)
        wanted, distinct = (torch.from_numpy(each).to(self.device) for each in (slots, np.unique(slots)))
        return self.run(pack.tokens, pack.positions, pack, distinct).index_select(0, wanted)

    def run(self, tokens: Tensor, positions: Tensor, layout: attention.Layout, read: Tensor | None = None) -> Tensor:
        """[tokens, hidden] from one row of [tokens] on the packed path. Given `read`, only those slots are right."""
        with self.autocast():
            output = self.body(
                input_ids=tokens[None],
                position_ids=positions[None],
                use_cache=False,
                layout=layout,
                windows=self._windows,
                read=read,
            )
        return output.last_hidden_state.squeeze(0)

    def padded(self, sequences: Sequence[Ids]) -> dict[str, Any]:
        """The stock path's arguments. The mask comes from lengths, so the padding's id does not matter."""
        mask = length_mask([len(ids) for ids in sequences], self.device)
        tokens = torch.tensor([token for ids in sequences for token in ids], device=self.device)
        inputs = {"input_ids": torch.zeros_like(mask, dtype=torch.long).masked_scatter(mask, tokens)}
        caching = {"use_cache": False} if hasattr(self.config, "use_cache") else {}
        return inputs | {"attention_mask": mask.long()} | caching

    def micro_batches(self, items: Sequence[Sequence[Ids]], cluster: Cluster | None = None) -> list[list[int]]:
        """Positions of `items`: all of them, or this process's share in `cluster`."""
        return micro_batches(
            items, self.budget.tokens, shares_prefixes=not self.fallback_reason, cluster=cluster or Cluster()
        )

    def map(self, sequences: Sequence[Ids], work: Callable[[list[int]], Sequence[T]]) -> list[T]:
        """One result for each sequence, in order. `work` gets the positions of one micro-batch at a time."""

        def run() -> list[T]:
            results: dict[int, T] = {}
            for batch in self.micro_batches([[ids] for ids in sequences]):
                results |= zip(batch, work(batch), strict=True)
            return [results[index] for index in range(len(sequences))]

        return self.budget.retry(run)

    def autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.mode.dtype == torch.bfloat16)

    @contextmanager
    def without_adapter(self) -> Iterator[None]:
        before, self.mode.adapter = self.mode.adapter, False
        try:
            yield
        finally:
            self.mode.adapter = before

    def _shrink(self, model: Any) -> None:
        """Keeps each frozen weight once, in the form that it is used in."""
        trains = any(weight.requires_grad for weight in model.parameters())
        if not trains and (not self.fallback_reason or self.mode.dtype != torch.float32):
            for projection in (each for each in self.projections if each.used):
                projection.settle()
        embedding = model.get_input_embeddings()
        if type(embedding) is nn.Embedding and not (self.fallback_reason or embedding.weight.requires_grad):
            small = embedding.weight.to(self.mode.dtype)
            if all(torch.equal(a.float(), b) for a, b in zip(small.chunk(64), embedding.weight.chunk(64), strict=True)):
                embedding.weight.data = small
                embedding.register_forward_hook(lambda module, inputs, states: states.float())


def _slots(paths: Sequence[np.ndarray], positions: Sequence[Sequence[int]]) -> np.ndarray:
    return np.concatenate([path[list(wanted)] for path, wanted in zip(paths, positions, strict=True)])
