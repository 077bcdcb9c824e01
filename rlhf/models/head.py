"""The vocabulary head, a tile of rows at a time, so that logits never exist for a whole batch."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from rlhf.models.drawing import draw
from rlhf.models.products import Derived, packed, product
from rlhf.models.projection import Mode

_TILE_LOGITS = {"cpu": 2**22}
_TILE_LOGITS_ELSEWHERE = 2**27
_PARTS = 64  # of the weight, as it is converted: at once, that would take two copies in fp32


class Head:
    """Turns hidden states [rows, hidden] into distributions over the next token, at some temperature."""

    def __init__(self, layer: Any, config: Any, mode: Mode) -> None:
        self._layer, self._mode = layer, mode
        self._softcap = getattr(config, "final_logit_softcapping", None)  # Gemma 2
        # Cohere multiplies its logits, Falcon-H1 too, and Granite divides them.
        factor = getattr(config, "logit_scale", None) or getattr(config, "lm_head_multiplier", None) or 1.0
        self._scale = factor / (getattr(config, "logits_scaling", None) or 1.0)
        self._bias = getattr(layer, "bias", None)
        self._forth = Derived([layer.weight], lambda dtype: packed(self._converted(dtype)))
        self._back = Derived([layer.weight], lambda dtype: packed(self._converted(dtype).T))
        (self.vocabulary, self.width), device = layer.weight.shape, layer.weight.device
        self.tile = max(1, _TILE_LOGITS.get(device.type, _TILE_LOGITS_ELSEWHERE) // self.vocabulary)

    @property
    def dtype(self) -> torch.dtype:
        return self._mode.dtype

    def _converted(self, dtype: torch.dtype) -> Tensor:
        weight = self._layer.weight.detach()
        if dtype == torch.float32 or self._softcap:
            return weight.to(dtype)
        # A shift of all logits changes no probability. GPT-2's lie near -100, where bf16 has steps of 0.5.
        mean = torch.stack([part.float().sum(0) for part in weight.chunk(_PARTS)]).sum(0) / len(weight)
        centred = torch.empty_like(weight, dtype=dtype)
        for part, place in zip(weight.chunk(_PARTS), centred.chunk(_PARTS), strict=True):
            torch.sub(part, mean, out=place)
        return centred

    def hidden_grad(self, grad: Tensor) -> Tensor:
        """[rows, hidden] from the gradient of the plain product, [rows, vocabulary]."""
        return product(grad.to(self.dtype), self._back(self.dtype))

    def tiles(self, rows: int) -> Iterator[slice]:
        """Of equal size, since a product with a few rows costs nearly as much as a full one."""
        size = -(-rows // -(-rows // self.tile)) if rows else 1
        return (slice(start, start + size) for start in range(0, rows, size))

    def logits(self, hidden: Tensor, temperature: float) -> Tensor:
        """[rows, vocabulary] in fp32, for one tile, without gradients."""
        logits = product(hidden.to(self.dtype), self._forth(self.dtype)).float()
        if self._bias is not None:
            logits += self._bias.detach()
        if self._softcap:
            return logits.mul_(self._scale / self._softcap).tanh_().mul_(self._softcap / temperature)
        return logits if self._scale == temperature else logits.mul_(self._scale / temperature)

    def slope(self, logits: Tensor, temperature: float) -> Tensor | float:
        """The derivative of `logits` by the plain product."""
        if self._softcap:
            return (1 - (logits * (temperature / self._softcap)).square_()) * (self._scale / temperature)
        return self._scale / temperature

    def logprobs(
        self, hidden: Tensor, targets: Tensor, temperature: float, *, entropies: bool = False
    ) -> tuple[Tensor, Tensor]:
        """The log-probabilities of `targets` [rows], and the entropies (zeros unless asked for)."""
        if not torch.is_grad_enabled():
            hidden = hidden.detach()
        weight = self._layer.weight if torch.is_grad_enabled() else None
        bias = self._bias if torch.is_grad_enabled() else None
        return _TiledLogprobs.apply(hidden, weight, bias, self, targets, temperature, entropies)

    @torch.no_grad()
    def sample(self, hidden: Tensor, uniforms: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
        """A token for each row, and its log-probability, from `uniforms` [rows] in (0, 1]."""
        drawn = [draw(self.logits(hidden[tile], temperature), uniforms[tile]) for tile in self.tiles(len(hidden))]
        return torch.cat([tokens for tokens, _ in drawn]), torch.cat([logprobs for _, logprobs in drawn])

    @torch.no_grad()
    def contrast(
        self, hidden: Tensor, other: "Head", other_hidden: Tensor, targets: Tensor, temperature: float
    ) -> Tensor:
        """[rows, 2]: the exact KL(this ‖ other) over the vocabulary, and the other's log-probability of `targets`."""
        results = hidden.new_zeros(len(hidden), 2, dtype=torch.float32)
        for tile in self.tiles(len(hidden)):
            ours = self.logits(hidden[tile], temperature).log_softmax(-1)
            theirs = other.logits(other_hidden[tile], temperature).log_softmax(-1)
            results[tile, 1] = theirs.gather(1, targets[tile, None])[:, 0]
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
        temperature: float,
        wants_entropies: bool,
    ) -> tuple[Tensor, Tensor]:
        ctx.head, ctx.temperature, ctx.wants_entropies = head, temperature, wants_entropies
        ctx.ahead = ctx.needs_input_grad[0] and not (wants_entropies or any(ctx.needs_input_grad[1:3]))
        logprobs, entropies = (hidden.new_zeros(len(hidden), dtype=torch.float32) for _ in range(2))
        directions = torch.empty_like(hidden, dtype=torch.float32) if ctx.ahead else hidden
        for tile in head.tiles(len(hidden)):
            logits = head.logits(hidden[tile], temperature)
            slope = head.slope(logits, temperature) if ctx.ahead else 1.0
            distribution = torch.log_softmax(logits, -1, out=logits)
            logprobs[tile] = distribution.gather(1, targets[tile, None])[:, 0]
            if wants_entropies:
                entropies[tile] = -(distribution.exp() * distribution).sum(-1)
            if ctx.ahead:
                excess = _excess(torch.softmax(distribution, -1, out=distribution), targets[tile])
                excess, slope = _folded(excess, slope)
                directions[tile] = head.hidden_grad(excess).float() * -slope
        ctx.save_for_backward(directions, targets, entropies)
        return logprobs, entropies

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (hidden, targets, entropies), (logprob_grad, entropy_grad) = ctx.saved_tensors, grads
        unused = (None,) * 4
        if ctx.ahead:
            return hidden * logprob_grad[:, None], None, None, *unused
        head, hidden_grad = ctx.head, torch.empty_like(hidden)
        weight_grad = _WeightGradient(head.width) if ctx.needs_input_grad[1] else None
        bias_grad = hidden.new_zeros(head.vocabulary, dtype=torch.float32) if ctx.needs_input_grad[2] else None
        for tile in head.tiles(len(hidden)):
            logits = head.logits(hidden[tile], ctx.temperature)
            grad = _excess(logits.softmax(-1), targets[tile]).mul_(-logprob_grad[tile, None])
            if ctx.wants_entropies:
                distribution = logits.log_softmax(-1)
                grad -= distribution.exp() * (distribution + entropies[tile, None]) * entropy_grad[tile, None]
            grad = grad.mul_(head.slope(logits, ctx.temperature))
            if bias_grad is not None:
                bias_grad += grad.sum(0)
            grad = grad.to(head.dtype)
            hidden_grad[tile] = head.hidden_grad(grad)
            if weight_grad:
                weight_grad.add(grad, hidden[tile].to(head.dtype))
        return hidden_grad, weight_grad.total() if weight_grad else None, bias_grad, *unused


class _WeightGradient:
    """Each product makes a whole [vocabulary, hidden] matrix, so tiles wait until together they are as large."""

    def __init__(self, width: int) -> None:
        self._width = width
        self._waiting: list[tuple[Tensor, Tensor]] = []
        self._sum: Tensor | None = None

    def add(self, grad: Tensor, hidden: Tensor) -> None:
        self._waiting.append((grad, hidden))
        if sum(len(rows) for rows, _ in self._waiting) + len(grad) > self._width:
            self.total()

    def total(self) -> Tensor | None:
        if self._waiting:
            grads, hidden = map(torch.cat, zip(*self._waiting, strict=True))
            self._waiting.clear()
            part = product(grads.T, hidden.T)
            self._sum = part.float() if self._sum is None else self._sum.add_(part)
        return self._sum


def _excess(probabilities: Tensor, targets: Tensor) -> Tensor:
    """Probabilities less the one-hot targets, in place: the gradient of −log p by the logits."""
    probabilities[torch.arange(len(targets), device=targets.device), targets] -= 1
    return probabilities


def _folded(grad: Tensor, slope: Tensor | float) -> tuple[Tensor, float]:
    """A slope that is one number can wait until after the product, where there is less to multiply."""
    return (grad.mul_(slope), 1.0) if isinstance(slope, Tensor) else (grad, slope)
