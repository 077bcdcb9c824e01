"""Linear layers that read the same input cost one matrix product together, with or without LoRA."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rlhf.models import private
from rlhf.models.linear import Linear, is_linear
from rlhf.models.products import Derived, packed, product, rounded

_SIBLINGS = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))

Elementwise = Callable[[Tensor], Tensor]


@dataclass
class Mode:
    """The switches that all layers of one model share."""

    dtype: torch.dtype = torch.float32
    adapter: bool = True


class Projection:
    """Stands in for the `forward` of some linear layers, whose outputs it gives side by side.

    LoRA is folded into a copy of the weights once an update. The frozen weights are never written to.
    If nothing else reads them, which is what `exclusive` says, they are stored once.
    """

    def __init__(self, layers: Sequence[Linear], mode: Mode, exclusive: bool) -> None:
        self.layers, self.mode, self.widths = layers, mode, [layer.width for layer in layers]
        self.weights = [layer.weight for layer in layers]
        self.factors = [factor for layer in layers for factor in layer.factors]
        self._exclusive, self.used, self._settled = exclusive, False, False
        self._plain = Derived(self.weights, self._round)
        self._folded = Derived([*self.weights, *self.factors], self._fold)
        self._down = Derived(self.factors, lambda dtype: torch.cat(self.factors[::2]).to(dtype))
        self._up = Derived(self.factors, lambda dtype: torch.block_diag(*self.factors[1::2]).to(dtype))
        self._fixed: tuple[Tensor, Tensor | None] | None = None
        self._waiting: dict[int, tuple[Tensor, Tensor]] = {}

    def __call__(self, inputs: Tensor, before: Elementwise | None = None) -> Tensor:
        """`before` is applied to the inputs first, and again in the backward pass, so its result is not stored."""
        if inputs.dtype != self.mode.dtype:
            inputs = inputs.to(self.mode.dtype)
        matrix, bias = self._fixed or self._operands()
        if self._settled or not torch.is_grad_enabled():
            return product(before(inputs) if before else inputs, matrix, bias)
        factors = self.factors if self.mode.adapter else ()
        return _Project.apply(self, before, matrix, inputs, bias, *self.weights, *factors)

    def part(self, index: int, inputs: Tensor) -> Tensor:
        """One layer's output. The others' wait for their calls with the same inputs."""
        if index not in self._waiting or self._waiting[index][0] is not inputs:
            parts = private.writable_split(self(inputs), self.widths)
            self._waiting = {place: (inputs, part) for place, part in enumerate(parts)}
        return self._waiting.pop(index)[1]

    def plain(self) -> Tensor:
        """[out, in] in the compute type, without LoRA."""
        return self._plain(self.mode.dtype)

    def adapter(self) -> tuple[Tensor, Tensor]:
        """The layers' adapters as one, in the compute type: down is [ranks, in], and up [out, ranks] block-diagonal."""
        return self._down(self.mode.dtype), self._up(self.mode.dtype)

    def _round(self, dtype: torch.dtype) -> Tensor:
        """Frozen weights become views of the result, unless that would lose any of their bits."""
        matrix = _joined([layer.oriented(rounded(layer.weight.detach(), dtype)) for layer in self.layers])
        for layer, part in zip(self.layers, matrix.split(self.widths), strict=True):
            if self._exclusive and not layer.weight.requires_grad and torch.equal(part, layer.oriented(layer.weight)):
                layer.weight.data = layer.oriented(part)
        return matrix

    def _fold(self, dtype: torch.dtype) -> Tensor:
        # Onto the rounded weights, so that an adapter that changes nothing gives exactly the reference.
        starts = zip(self.layers, self.plain().split(self.widths), strict=True)
        return packed(_joined([rounded(layer.change().add_(start), dtype) for layer, start in starts]))

    def _operands(self) -> tuple[Tensor, Tensor | None]:
        self.used = True
        matrix = self._folded(self.mode.dtype) if self.factors and self.mode.adapter else self.plain()
        biases = [layer.bias for layer in self.layers if layer.bias is not None]
        return matrix, _joined(biases).to(self.mode.dtype) if biases else None

    def fix(self, fixed: bool) -> None:
        """While decoding, the same operands serve many small products: they are packed, and not looked at again."""
        if not self._settled:
            self._fixed = None
            if fixed:
                matrix, bias = self._operands()
                self._fixed = packed(matrix), bias

    def settle(self) -> None:
        """For a model that never trains: packs the operands for good, and empties weights that nothing else reads."""
        self.fix(True)
        self._settled = True
        self._plain.forget()
        for weight in self.weights if self._exclusive else ():
            weight.data = weight.new_empty(0)

    def values(self) -> dict[Tensor, Tensor]:
        """Each layer's weight as it is used, even if it was released."""
        parts = (self._fixed[0].to_dense() if self._fixed else self.plain()).split(self.widths)
        return {layer.weight: layer.oriented(part) for layer, part in zip(self.layers, parts, strict=True)}


def _joined(parts: Sequence[Tensor]) -> Tensor:
    return torch.cat(list(parts)) if len(parts) > 1 else parts[0]


class _Project(torch.autograd.Function):
    """Multiplies by the prepared matrix, and sends the gradient to the weights or LoRA factors behind it."""

    @staticmethod
    def forward(
        ctx: Any,
        projection: Projection,
        before: Elementwise | None,
        matrix: Tensor,
        inputs: Tensor,
        bias: Tensor | None,
        *weights_and_factors: Tensor,
    ) -> Tensor:
        ctx.projection, ctx.before = projection, before
        ctx.save_for_backward(inputs, *weights_and_factors[len(projection.layers) :])
        # Detached, since Falcon adds to the output in place, which autograd refuses for a view made in here.
        return product(before(inputs) if before else inputs, matrix, bias).detach()

    @staticmethod
    def backward(ctx: Any, *output_grads: Tensor) -> tuple[Tensor | None, ...]:
        (source, *factors), projection = ctx.saved_tensors, ctx.projection
        wants_inputs, wants_bias, wants_weights = ctx.needs_input_grad[3:6]
        inputs = source
        if ctx.before:
            with torch.enable_grad():
                inputs = ctx.before(source := source.detach().requires_grad_())
        rows, grad = inputs.detach().flatten(0, -2), output_grads[0].flatten(0, -2).contiguous()

        rows_grad = product(grad, projection.plain().T) if wants_inputs else None
        weight_grads = _weight_grads(projection, rows, grad) if wants_weights else [None] * len(projection.layers)
        factor_grads = _factor_grads(projection, rows, grad, rows_grad) if factors else []
        inputs_grad = None if rows_grad is None else rows_grad.view(inputs.shape)
        if ctx.before and wants_inputs:
            (inputs_grad,) = torch.autograd.grad(inputs, source, inputs_grad)
        return None, None, None, inputs_grad, grad.sum(0) if wants_bias else None, *weight_grads, *factor_grads


def _weight_grads(projection: Projection, rows: Tensor, grad: Tensor) -> Sequence[Tensor | None]:
    """Computed in the weights' own layout, which saves a transposing copy."""
    whole = product(grad.T, rows.T) if projection.plain().is_contiguous() else product(rows.T, grad.T).T
    return [layer.oriented(part) for layer, part in zip(projection.layers, whole.split(projection.widths), strict=True)]


def _factor_grads(projection: Projection, rows: Tensor, grad: Tensor, rows_grad: Tensor | None) -> list[Tensor]:
    """For each layer's down and up matrix in turn. Adds the adapter's part to `rows_grad`."""
    (down, up), count, scaling = projection.adapter(), len(projection.layers), projection.layers[0].scaling
    inner, inner_grad = product(rows, down), product(grad, up.T).mul_(scaling)
    if rows_grad is not None:
        rows_grad.addmm_(inner_grad, down)
    down_grads = product(inner_grad.T, rows.T).float().chunk(count)
    up_grads = product(inner.T, grad.T).float().mul_(scaling).T.split(projection.widths)
    blocks = (band.chunk(count, 1)[index] for index, band in enumerate(up_grads))
    return [each for pair in zip(down_grads, blocks, strict=True) for each in pair]


def install_projections(body: nn.Module, mode: Mode, *, exclusive: bool) -> dict[nn.Module, Projection]:
    """Reroutes every linear layer under `body`. The modules and their parameters stay as they are.

    Layers are joined only if `exclusive`: on the stock path, a model may read their weights itself.
    """
    children = dict(body.named_children())
    projections: dict[nn.Module, Projection] = {}
    for names in _SIBLINGS if exclusive else ():
        modules = [children[name] for name in names if is_linear(children.get(name))]
        layers = [*map(Linear, modules)]
        kinds = {(layer.weight.shape[1], layer.bias is None, layer.scaling) for layer in layers}
        if len(modules) == len(names) and len(kinds) == 1:
            projections |= dict.fromkeys(modules, joined := Projection(layers, mode, exclusive))
            for index, module in enumerate(modules):
                module.forward = partial(joined.part, index)
    for module in children.values():
        if not is_linear(module):
            projections |= install_projections(module, mode, exclusive=exclusive)
        elif module not in projections:
            module.forward = projections[module] = Projection([Linear(module)], mode, exclusive)
    return projections
