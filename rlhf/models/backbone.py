"""A transformers model without its head: sequences in, hidden states out."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from rlhf.data.examples import Ids
from rlhf.distributed.cluster import Cluster
from rlhf.kernels import private
from rlhf.kernels.attention import Attention, send
from rlhf.kernels.tree_attention import BlockAttention, Branch
from rlhf.models import attention
from rlhf.models.batching import micro_batches
from rlhf.models.compute import Compute
from rlhf.models.linear import Linear, linear_layers
from rlhf.models.loading import short_name
from rlhf.models.mode import Mode
from rlhf.models.packing import PrefixTree
from rlhf.models.probe import Probe, padded
from rlhf.models.projection import Projection
from rlhf.models.verification import EXACT, patch

T = TypeVar("T")
Positions = Sequence[Sequence[int] | np.ndarray]

# cuDNN's attention is planned anew for each shape, and few shapes here recur.
_WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Backbone:
    """As it is built, it runs transformers' own code in fp32 on padded batches. `preparation.prepare` speeds it up."""

    def __init__(self, probe: Probe, compute: Compute) -> None:
        self.model, self.probe, self.context = probe.model, probe, probe.context
        self.body, self.config = self.model.base_model, self.model.config.get_text_config()
        self.name = short_name(self.model.name_or_path) or self.config.model_type
        self.device, self.memory, self.budget, self._say = compute.device, compute.memory, compute.budget, compute.say
        self.mode = Mode(sharded=compute.mesh is not None)
        self.projections = {module: Projection([each], self.mode) for module, each in linear_layers(self.body).items()}
        self.layers = [projection.layers[0] for projection in self.projections.values()]
        self.called: set[Linear] = set()  # the layers that the probe's pass went through
        self.shares_prefixes = False
        self.tree_attention: Callable[[Sequence[Branch], torch.device], Attention] = BlockAttention
        self.tolerance = EXACT  # the relative error of states that the compute type explains
        self.switched_off: dict[str, str] = {}
        self._stock_attention = private.attention_name(self.model.config)
        self._trainable = [weight for weight in self.model.parameters() if weight.requires_grad]
        self._refreshed = self.version

    @property
    def trains(self) -> bool:
        return bool(self._trainable)

    @property
    def version(self) -> int:
        """A number that changes when a trainable weight is written to."""
        return sum(map(private.version, self._trainable))

    def refresh(self) -> None:
        """The one way from the trained weights to the copies that matmuls read. Every pass begins with it."""
        if self._refreshed != (version := self.version):
            self.mode.refresh()
            self._refreshed = version

    def report(self, speedup: str, reason: str) -> None:
        if speedup not in self.switched_off:
            self.switched_off[speedup] = reason
            self._say(f"{speedup} is off for {self.name}: {reason}.")

    def hidden(self, sequences: Sequence[Ids], positions: Positions) -> Tensor:
        """[all positions, hidden]: the final states at `positions[i]` of `sequences[i]`, in one pass."""
        if self.shares_prefixes:
            tree = PrefixTree(sequences)
            return self.packed(tree, positions, self.tree_attention(tree.branches, self.device))
        with self.running():
            states = self.body(**self.padded(sequences)).last_hidden_state
        paths = list(np.arange(states.shape[:2].numel()).reshape(states.shape[:2]))
        return states.flatten(0, 1).index_select(0, send(_places(paths, positions), self.device))

    def packed(self, tree: PrefixTree, positions: Positions, attend: Attention) -> Tensor:
        """The same for the sequences of a tree."""
        places = _places(tree.paths, positions)
        arrays = tree.tokens, tree.positions, np.unique(places), places
        tokens, token_positions, read, wanted = (send(each, self.device) for each in arrays)
        return self.run(tokens, token_positions, attend, read).index_select(0, wanted)

    def run(self, tokens: Tensor, positions: Tensor, attend: Attention, read: Tensor | None = None) -> Tensor:
        """[tokens, hidden] from one row of [tokens], if prefixes are shared. Given `read`, only those are right."""
        with self.running():
            output = self.body(
                input_ids=tokens[None],
                position_ids=positions[None],
                use_cache=False,
                attention=attend,
                attention_dtype=self.mode.dtype,
                windows=attention.sliding_windows(self.config),
                read=read,
            )
        return output.last_hidden_state.squeeze(0)

    def padded(self, sequences: Sequence[Ids]) -> dict[str, Any]:
        return padded(sequences, self.config, self.device)

    def micro_batches(self, items: Sequence[Sequence[Ids]], cluster: Cluster | None = None) -> list[list[int]]:
        """Positions of `items` for training: all of them, or this process's share in `cluster`."""
        shares = self.shares_prefixes
        return micro_batches(items, self.budget.tokens, shares_prefixes=shares, cluster=cluster or Cluster())

    def gradless_batches(self, sequences: Sequence[Ids]) -> list[list[int]]:
        """Positions of `sequences` for passes without gradients, which may be larger."""
        items, tokens = [[ids] for ids in sequences], self.memory.gradless_tokens
        return micro_batches(items, tokens, shares_prefixes=self.shares_prefixes, cluster=Cluster())

    def map(self, sequences: Sequence[Ids], work: Callable[[list[int]], Sequence[T]]) -> list[T]:
        """One result for each sequence, in order. `work` gets the positions of one micro-batch at a time."""

        def run() -> list[T]:
            results: dict[int, T] = {}
            for batch in self.gradless_batches(sequences):
                results |= zip(batch, work(batch), strict=True)
            return [results[index] for index in range(len(sequences))]

        return self.budget.retry(run)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Surrounds every call of the model."""
        self.refresh()
        with ExitStack() as stack:
            stack.callback(self.mode.waiting.clear)  # after an error, those would keep the whole pass in memory
            if on_cuda := self.device.type == "cuda":
                stack.enter_context(sdpa_kernel(_WITHOUT_CUDNN))
            if self.mode.dtype == torch.bfloat16:  # a cache of casts would outlive a CUDA graph's capture
                stack.enter_context(torch.autocast("cuda" if on_cuda else "cpu", torch.bfloat16, cache_enabled=False))
            yield

    @contextmanager
    def without_adapter(self) -> Iterator[None]:
        with ExitStack() as undo:
            patch(undo, self.mode, "adapter", False)
            yield

    @contextmanager
    def with_stock_attention(self) -> Iterator[None]:
        """For `generate`, which builds masks and keeps a cache of its own."""
        with ExitStack() as undo:
            if self.shares_prefixes:
                undo.callback(self.model.set_attn_implementation, attention.NAME)
                self.model.set_attn_implementation(self._stock_attention)
            yield

    @contextmanager
    def decoding(self) -> Iterator[None]:
        """The same weights serve many small matmuls, so a CPU holds them in oneDNN's layout meanwhile."""
        with ExitStack() as undo:
            if self.device.type == "cpu" and not self.mode.prepacked:
                for projection in self.projections.values():
                    undo.callback(projection.prepacked.drop)
                patch(undo, self.mode, "prepacked", True)
            yield


def _places(paths: Sequence[np.ndarray], positions: Positions) -> np.ndarray:
    return np.concatenate([path[np.asarray(wanted, int)] for path, wanted in zip(paths, positions, strict=True)])
