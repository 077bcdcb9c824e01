"""The last layer's MLP feeds nothing but final states, so it skips the tokens whose states are not read."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn


def install_pruning(body: nn.Module, is_exact: Callable[[], bool]) -> None:
    """The layer then heeds the keyword `read`, the row's distinct slots. Undone unless `is_exact()`."""
    layers: list[Any] = [module for module in body.modules() if "mlp" in dict(module.named_children())]
    if not layers:
        return
    layer = layers[-1]
    whole_layer, whole_mlp = layer.forward, layer.mlp.forward

    def at(slots: Tensor, states: Tensor) -> Tensor:
        results = whole_mlp(states.index_select(1, slots))
        return results.new_zeros(states.shape).index_copy_(1, slots, results)

    def pruned(*arguments: Any, read: Tensor | None = None, **options: Any) -> Any:
        layer.mlp.forward = whole_mlp if read is None else partial(at, read)
        return whole_layer(*arguments, **options)

    layer.forward = pruned
    try:
        exact = is_exact()
    except Exception:  # an MLP with other arguments or results
        exact = False
    if not exact:
        layer.forward, layer.mlp.forward = whole_layer, whole_mlp
