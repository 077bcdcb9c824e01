"""The vocabulary head, a tile of rows at a time, so that logits never exist for a whole batch."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from rlhf.kernels import logprobs as kernels
from rlhf.kernels.compiler import Compiler
from rlhf.kernels.matmul import linear, prepacked
from rlhf.kernels.sampling import sample_tokens
from rlhf.models.mode import Copy, Mode

_CPU_TILE, _GPU_TILE = 2**22, 2**26  # logits
_PARTS = 64  # of the weight, as it is centred: at once, that would take two copies in fp32
_GRADIENT_PARTS = 16

Scaling = tuple[Tensor | None, float, float]
"""The bias, scale and soft cap that turn the matmul's outputs into logits."""


class Head:
    """Turns hidden states [rows, hidden] into distributions over the next token, at some temperature."""

    def __init__(self, layer: Any, config: Any, mode: Mode) -> None:
        self._layer, self._mode, self.compiler = layer, mode, Compiler()
        self._softcap = getattr(config, "final_logit_softcapping", None)  # Gemma 2
        # Cohere multiplies its logits, Falcon-H1 too, and Granite divides them.
        factor = getattr(config, "logit_scale", None) or getattr(config, "lm_head_multiplier", None) or 1.0
        self._scale = factor / (getattr(config, "logits_scaling", None) or 1.0)
        self._bias = getattr(getattr(layer, "original_module", layer), "bias", None)  # peft's wrapper hides it
        self._matrix = Copy(mode, layer.parameters(), lambda out: prepacked(self._centred(out)))
        self._transposed = Copy(mode, layer.parameters(), lambda out: prepacked(self._centred(None).T))
        self.vocabulary, self.width = layer.weight.shape
        self.tile = max(1, (_CPU_TILE if layer.weight.is_cpu else _GPU_TILE) // self.vocabulary)

    @property
    def dtype(self) -> torch.dtype:
        return self._mode.dtype

    def _centred(self, out: Tensor | None) -> Tensor:
        weight = self._layer.weight.detach()
        if self.dtype == torch.float32 or self._softcap:
            return weight.to(self.dtype)
        # A shift of all logits changes no probability. GPT-2's lie near -100, where bf16 has steps of 0.5.
        mean = torch.stack([part.float().sum(0) for part in weight.chunk(_PARTS)]).sum(0) / len(weight)
        centred = torch.empty_like(weight, dtype=self.dtype) if out is None else out
        for part, place in zip(weight.chunk(_PARTS), centred.chunk(_PARTS), strict=True):
            torch.sub(part, mean, out=place)
        return centred

    def tiles(self, rows: int) -> Iterator[slice]:
        """Of equal size, since a matmul with a few rows costs nearly as much as a full one."""
        size = -(-rows // -(-rows // self.tile)) if rows else 1
        return (slice(start, start + size) for start in range(0, rows, size))

    def outputs(self, hidden: Tensor) -> Tensor:
        """[rows, vocabulary] in the compute type: the matmul alone, for one tile."""
        return linear(hidden.to(self.dtype), self._matrix())

    def hidden_grad(self, outputs_grad: Tensor) -> Tensor:
        matrix = self._matrix()
        return linear(outputs_grad, self._transposed() if matrix.is_mkldnn else matrix.T)

    def scaling(self, temperature: float) -> Scaling:
        bias = None if self._bias is None else self._bias.detach()
        if self._softcap:
            return bias, self._scale / self._softcap, self._softcap / temperature
        return bias, self._scale / temperature, 0.0

    def logits(self, hidden: Tensor, temperature: float) -> Tensor:
        """[rows, vocabulary] in fp32, for one tile, without gradients."""
        return kernels.logits(self.outputs(hidden), *self.scaling(temperature))

    def logprobs(
        self, hidden: Tensor, targets: Tensor, temperature: float, *, entropies: bool = False
    ) -> tuple[Tensor, Tensor]:
        """The log-probabilities of `targets` [rows], and the entropies (zeros unless asked for)."""
        sources = (hidden, self._layer.weight, self._bias) if torch.is_grad_enabled() else (hidden.detach(), None, None)
        return _TiledLogprobs.apply(*sources, self, targets[:, None], self.scaling(temperature), entropies)

    @torch.no_grad()
    def sample(self, hidden: Tensor, uniforms: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
        """A token for each row, and its log-probability, from `uniforms` [rows] in (0, 1]."""
        tiles = self.tiles(len(hidden))
        drawn = [sample_tokens(self.logits(hidden[tile], temperature), uniforms[tile]) for tile in tiles]
        return torch.cat([tokens for tokens, _ in drawn]), torch.cat([logprobs for _, logprobs in drawn])

    @torch.no_grad()
    def contrast(
        self, hidden: Tensor, other: "Head", other_hidden: Tensor, targets: Tensor, temperature: float
    ) -> Tensor:
        """[rows, 2]: the exact KL(this ‖ other) over the vocabulary, and the other's log-probability of `targets`.

        Rows that only one head has are padding and stand for no token, so the KL leaves them out.
        """
        results, shared = hidden.new_zeros(len(hidden), 2, dtype=torch.float32), min(self.vocabulary, other.vocabulary)
        for tile in self.tiles(len(hidden)):
            ours = self.logits(hidden[tile], temperature)[:, :shared].log_softmax(-1)
            theirs = other.logits(other_hidden[tile], temperature).log_softmax(-1)
            results[tile, 1] = theirs.gather(1, targets[tile, None])[:, 0]
            if other.vocabulary > shared:
                theirs = theirs[:, :shared].log_softmax(-1)
            results[tile, 0] = theirs.sub_(ours).mul_(ours.exp_()).sum(-1).neg_().clamp_(min=0)
        return results


class _TiledLogprobs(torch.autograd.Function):
    """The backward pass computes each tile's logits again, unless it can do without them.

    With a frozen head and no entropy, a row's gradient has a known direction, which the forward pass keeps.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        head: Head,
        targets: Tensor,
        scaling: Scaling,
        wants_entropies: bool,
    ) -> tuple[Tensor, Tensor]:
        ctx.head, ctx.weight, ctx.scaling, ctx.wants_entropies = head, weight, scaling, wants_entropies
        ctx.ahead = ctx.needs_input_grad[0] and not (wants_entropies or any(ctx.needs_input_grad[1:3]))
        logprobs, entropies = (hidden.new_zeros(len(hidden), 1, dtype=torch.float32) for _ in range(2))
        directions, run = torch.empty_like(hidden) if ctx.ahead else hidden, head.compiler.run
        for tile in head.tiles(len(hidden)):
            outputs = head.outputs(hidden[tile])
            if ctx.ahead:
                logprobs[tile], grad = run(kernels.logprobs_with_gradient, outputs, targets[tile], *scaling)
                directions[tile] = head.hidden_grad(grad)
            else:
                logprobs[tile] = run(kernels.logprobs, outputs, targets[tile], *scaling)
            if wants_entropies:
                entropies[tile] = run(kernels.entropies_with_gradient, outputs, *scaling)[0]
        ctx.save_for_backward(directions, targets)
        return logprobs.squeeze(1), entropies.squeeze(1)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (hidden, targets), head, scaling, unused = ctx.saved_tensors, ctx.head, ctx.scaling, (None,) * 4
        logprob_weights, entropy_weights = (-scaling[1] * grad[:, None] for grad in grads)
        if ctx.ahead:
            return hidden * logprob_weights, None, None, *unused
        hidden_grad, run = torch.empty_like(hidden), head.compiler.run
        weight_grad = _WeightGradient(ctx.weight) if ctx.needs_input_grad[1] else None
        bias_grad = hidden.new_zeros(head.vocabulary, dtype=torch.float32) if ctx.needs_input_grad[2] else None
        for tile in head.tiles(len(hidden)):
            outputs = head.outputs(hidden[tile])
            grad = run(kernels.logprobs_with_gradient, outputs, targets[tile], *scaling)[1]
            grad *= logprob_weights[tile].to(grad.dtype)
            if ctx.wants_entropies:
                grad.addcmul_(run(kernels.entropies_with_gradient, outputs, *scaling)[1], entropy_weights[tile])
            hidden_grad[tile] = head.hidden_grad(grad)
            if bias_grad is not None:
                bias_grad += grad.sum(0, dtype=torch.float32)
            if weight_grad:
                weight_grad.add(grad, hidden[tile].to(grad.dtype))
        return hidden_grad, weight_grad.finish() if weight_grad else None, bias_grad, *unused


class _WeightGradient:
    """Each matmul writes a whole [vocabulary, hidden] matrix, so tiles wait until together they are as large.

    A gradient that the optimizer has allocated is added to in place. Autograd would hold a second one through the
    whole backward pass, until the tied embeddings have theirs.
    """

    def __init__(self, weight: Tensor) -> None:
        allocated = weight.grad if weight.is_leaf else None
        self._sum = torch.zeros_like(weight) if allocated is None else allocated
        self._returned = self._sum if allocated is None else None
        self._waiting: list[tuple[Tensor, Tensor]] = []

    def add(self, grad: Tensor, hidden: Tensor) -> None:
        self._waiting.append((grad, hidden))
        if sum(len(rows) for rows, _ in self._waiting) + len(grad) > hidden.shape[1]:
            self.finish()

    def finish(self) -> Tensor | None:
        """What autograd still has to add to the weight's gradient."""
        if self._waiting:
            hidden = torch.cat([hidden for _, hidden in self._waiting])
            columns = (grad.chunk(_GRADIENT_PARTS, 1) for grad, _ in self._waiting)
            for part, *grads in zip(self._sum.chunk(_GRADIENT_PARTS), *columns, strict=True):
                part += linear(torch.cat(grads).T, hidden.T)
            self._waiting.clear()
        return self._returned
