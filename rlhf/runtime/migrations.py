"""Opens what earlier releases stored."""

from collections.abc import Mapping, Sequence

from torch import Tensor


def named_tensors(tensors: Mapping[str, Tensor], names: Sequence[str]) -> dict[str, Tensor]:
    """A checkpoint's tensors of format 1, under their keys of format 2.

    Format 1 numbered the trainable parameters: the policy's and then the critic's, each in the order in which
    transformers and peft register them. `names` are in that order.
    """
    name_of = {str(number): name for number, name in enumerate(names)}
    renamed = {}
    for key, tensor in tensors.items():
        first, second = key.split(".")
        kind, number = ("chosen", second) if first == "extra/chosen" else (second, first)
        renamed[f"{kind}/{name_of.get(number, number)}"] = tensor
    return renamed
