"""What a model's own forward and backward pass give for a short text, to compare the engine's with."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from rlhf.core.masked import length_mask
from rlhf.data.examples import Ids
from rlhf.models.loading import context_length
from rlhf.models.verification import EXACT, in_fp32, probe_sequences, relative_error, short_window

Hidden = Callable[[Sequence[Ids], Sequence[Sequence[int]]], Tensor]
"""From sequences and positions in each to the final states there."""

_OFFSETS = 16


@dataclass(frozen=True)
class Probe:
    """`states` are [tokens, hidden]. `gradient` is there if the model trains, and has crossed every layer."""

    model: Any
    context: int
    sequences: list[Ids]
    states: Tensor
    gradient: Tensor | None

    @classmethod
    def of(cls, model: Any, tokenizer: Any, *, trains: bool) -> Self:
        """Call this before anything changes the model."""
        config = model.config.get_text_config()
        context = context_length(config, tokenizer)
        sequences = probe_sequences(tokenizer, context)

        def stock() -> Tensor:
            rows = model.base_model(**padded(sequences, config, model.device)).last_hidden_state
            return torch.cat([row[: len(ids)] for row, ids in zip(rows, sequences, strict=True)])

        with short_window(config), in_fp32(model):
            return cls(model, context, sequences, *_with_gradient(model, stock, trains))

    @property
    def is_causal(self) -> bool:
        """Whether two sequences have the same states for as long as they have the same tokens."""
        first, shared = len(self.sequences[0]), len(self.sequences[0]) // 3
        echoed = torch.cat([self.states[first : first + shared], self.states[shared:]])
        return relative_error(echoed, self.states) <= EXACT

    @torch.no_grad()
    def typical_error(self, hidden: Hidden) -> float:
        """The states' relative error. In a mixture of experts it is the median token's, since rounding may send a few
        tokens to other experts.
        """
        with short_window(self.model.config.get_text_config()):
            states = hidden(self.sequences, [range(len(ids)) for ids in self.sequences]).float()
        if any("expert" in name for name, _ in self.model.named_parameters()):
            distances = (states - self.states).norm(dim=1, keepdim=True)
            states = self.states + (states - self.states) * distances.median() / distances.clamp(min=1e-12)
        return relative_error(states, self.states)

    def errors(self, hidden: Hidden, *, backward: bool = False) -> tuple[float, float]:
        """The relative errors of the states and of the gradient, which is 0 unless asked for."""
        # Some states are left unread, as they are in a run.
        read = [range(0 if index else len(ids) // 2, len(ids)) for index, ids in enumerate(self.sequences)]
        expected = self.states[read[0].start :]
        with short_window(self.model.config.get_text_config()):
            states, gradient = _with_gradient(self.model, lambda: hidden(self.sequences, read), backward)
        if gradient is None or self.gradient is None:
            return relative_error(states, expected), 0.0
        return relative_error(states, expected), relative_error(gradient, self.gradient)


def padded(sequences: Sequence[Ids], config: Any, device: torch.device) -> dict[str, Any]:
    """The stock forward pass's arguments. The mask comes from lengths, so the padding's id does not matter."""
    mask = length_mask([len(ids) for ids in sequences], device)
    tokens = torch.tensor([token for ids in sequences for token in ids], device=device)
    inputs = {"input_ids": torch.zeros_like(mask, dtype=torch.long).masked_scatter(mask, tokens)}
    caching = {"use_cache": False} if hasattr(config, "use_cache") else {}
    return inputs | {"attention_mask": mask.long()} | caching


def _with_gradient(model: Any, run: Callable[[], Tensor], backward: bool) -> tuple[Tensor, Tensor | None]:
    """The gradient is that of the last states, by offsets to the embeddings. Those go by token id, so it is the same
    however the tokens are laid out.
    """
    if not backward:
        with torch.no_grad():
            return run(), None
    offsets: list[Tensor] = []

    def offset(module: object, inputs: tuple[Tensor, ...], states: Tensor) -> Tensor:
        offsets.append(torch.zeros(_OFFSETS, states.shape[-1], device=states.device, requires_grad=True))
        return states + offsets[-1][inputs[0] % _OFFSETS]

    with torch.enable_grad(), model.get_input_embeddings().register_forward_hook(offset):
        states = run()
        last = states[-(2 * _OFFSETS) :].float()
        directions = torch.randn(last.shape, generator=torch.Generator().manual_seed(0), device="cpu")
        (gradient,) = torch.autograd.grad(last, offsets[0], directions.to(last.device))
    return states.detach(), gradient
