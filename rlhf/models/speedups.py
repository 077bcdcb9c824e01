"""The speed-ups of a backbone. Each is one step that can be undone, and does nothing to a model that it does not suit.

Every family has its own classes, so a trial on each module decides whether it has the form that is sped up.
"""

import operator
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from inspect import signature
from typing import Any, get_args

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.activations import NewGELUActivation
from transformers.modeling_layers import GradientCheckpointingLayer

from rlhf.kernels import private
from rlhf.kernels.gate import Activation, gate
from rlhf.kernels.norm import rms_norm
from rlhf.kernels.rope import rope
from rlhf.kernels.tree_attention import FlashAttention
from rlhf.models import attention
from rlhf.models.backbone import Backbone
from rlhf.models.mode import Mode
from rlhf.models.projection import Projection
from rlhf.models.verification import patch

_SIBLINGS = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))
_ROPE = "rotary_pos_emb"


def share_prefixes(backbone: Backbone, undo: ExitStack) -> None:
    """Sequences run as one prefix tree, through an attention function of ours."""
    attention.sliding_windows(backbone.config)
    undo.callback(backbone.model.set_attn_implementation, private.attention_name(backbone.model.config))
    backbone.model.set_attn_implementation(attention.NAME)
    if private.attention_name(backbone.model.config) != attention.NAME:
        raise NotImplementedError("it has an attention of its own")
    patch(undo, backbone, "shares_prefixes", True)
    # A packed row has no padding, and looking for some would make the host wait for the device.
    patch(undo, backbone.body, "warn_if_padding_and_no_attention_mask", lambda *arguments: None)


def join_projections(backbone: Backbone, undo: ExitStack) -> None:
    """Layers that read the same input share one matmul."""
    projections = dict(backbone.projections)
    for parent in backbone.body.modules():
        for names in _SIBLINGS:
            modules: list[Any] = [getattr(parent, name, None) for name in names]
            layers = [projections[module].layers[0] for module in modules if module in projections]
            kinds = {(each.inputs, each.bias is None, each.scaling, each.weight.requires_grad) for each in layers}
            ranks = {len(each.factors[0]) if each.factors else 0 for each in layers}
            if len(layers) == len(names) and len(kinds) == len(ranks) == 1:
                projections |= dict.fromkeys(modules, joined := Projection(layers, backbone.mode))
                for index, module in enumerate(modules):
                    patch(undo, module, "forward", partial(joined.part, index))
    patch(undo, backbone, "projections", projections)


@torch.no_grad()
def fuse_norms(backbone: Backbone, undo: ExitStack) -> None:
    for module in _named(backbone, "RMSNorm"):
        weight, eps = getattr(module, "weight", None), getattr(module, "variance_epsilon", getattr(module, "eps", None))
        if weight is None or weight.dim() != 1 or eps is None or len(signature(module.forward).parameters) > 1:
            continue
        # The second row has one huge feature, so that any clamp of the module's own shows.
        trial = torch.linspace(-1, 3, len(weight), device=weight.device).repeat(1, 2, 1)
        trial[0, 1, 0] = 1e5
        for offset in (0.0, 1.0):  # Gemma's gain is 1 + weight
            fused = partial(_rms_norm, weight, offset, torch.tensor(eps, device=weight.device))
            if torch.allclose(fused(Mode(), trial), module(trial), rtol=1e-4, atol=1e-6):
                patch(undo, module, "forward", partial(fused, backbone.mode))
                break


def _rms_norm(weight: Tensor, offset: float, eps: Tensor, mode: Mode, inputs: Tensor) -> Tensor:
    return rms_norm(inputs, weight + offset if offset else weight, eps, mode.dtype, mode.compiler)


@torch.no_grad()
def fuse_rope(backbone: Backbone, undo: ExitStack) -> None:
    """A family that pairs the features in another way keeps its own function."""
    angles = torch.linspace(-1, 3, 48, device="cpu").view(2, 1, 3, 8)
    trial = *angles.flip(0).unsqueeze(2), *angles
    for functions in map(private.kernel_functions, _named(backbone, "Attention")):
        if stock := functions.get(_ROPE):
            try:
                same = torch.allclose(torch.cat(_Rope(stock, Mode())(*trial)), torch.cat(stock(*trial)), atol=1e-5)
            except RuntimeError:  # gpt-oss takes each angle once, not twice
                same = False
            if same:
                undo.callback(operator.setitem, functions, _ROPE, stock)
                functions[_ROPE] = _Rope(stock, backbone.mode)

    def in_compute_type(module: nn.Module, inputs: object, angles: object) -> object:
        """Cosines in fp32 would turn queries and keys to fp32 and back, in every layer."""
        return tuple(part.to(backbone.mode.dtype) for part in angles) if isinstance(angles, tuple) else angles

    for module in _named(backbone, "RotaryEmbedding"):
        undo.enter_context(module.register_forward_hook(in_compute_type))


class _Rope(nn.Module):
    def __init__(self, stock: nn.Module, mode: Mode) -> None:
        super().__init__()
        self.stock, self.mode = stock, mode

    def forward(self, queries: Tensor, keys: Tensor, cos: Tensor, sin: Tensor, *more: Any, **options: Any) -> Any:
        if more or options or queries.shape[-1] != cos.shape[-1]:
            return self.stock(queries, keys, cos, sin, *more, **options)
        return rope(queries, keys, cos, sin, self.mode.compiler)


@torch.no_grad()
def fuse_activations(backbone: Backbone, undo: ExitStack) -> None:
    """A gated MLP then stores two wide tensors for the backward pass, and not four."""
    for module in backbone.body.modules():
        if isinstance(module, NewGELUActivation):
            patch(undo, module, "forward", partial(F.gelu, approximate="tanh"))
    for module in _named(backbone, "MLP"):
        widening = [getattr(module, name) for name in ("gate_up_proj", "gate_proj", "up_proj") if hasattr(module, name)]
        layers: list[Any] = [*widening, getattr(module, "down_proj", None)]
        widen, narrow = backbone.projections.get(layers[0]), backbone.projections.get(layers[-1])
        if not (widen and narrow and len(widen.layers) == len(widening)):
            continue
        if sum(widen.widths) == 2 * narrow.layers[0].inputs and (activation := _activation(module, layers, widen)):
            patch(undo, module, "forward", partial(_gated_mlp, widen, narrow, activation))


def _activation(mlp: nn.Module, layers: list[nn.Module], widen: Projection) -> Activation | None:
    """Which gate lies between the MLP's linear `layers`, if nothing else does."""
    (*widening, last), own = layers, set(mlp.parameters()).difference(*(each.parameters() for each in layers))
    if own or len(signature(mlp.forward).parameters) > 1:
        return None
    device = widen.weights[0].device
    # Large, so that any clamp or sparsity of the module's own shows.
    both = torch.linspace(-5, 5, sum(widen.widths) // 2, device=device).pow(3).repeat(1, 1, 2)
    inputs = torch.ones(1, 1, widen.layers[0].inputs, device=device)
    with ExitStack() as stubs:
        for module, part in zip(widening, both.split(widen.widths, -1), strict=True):
            patch(stubs, module, "forward", lambda given, part=part: part * given[..., :1])
        patch(stubs, last, "forward", lambda given: given)
        expected = mlp(inputs)
    return next((each for each in get_args(Activation) if torch.allclose(gate(both, each), expected, atol=1e-5)), None)


def _gated_mlp(widen: Projection, narrow: Projection, activation: Activation, inputs: Tensor) -> Tensor:
    return narrow(widen(inputs), activation)


def prune_last_layer(backbone: Backbone, undo: ExitStack) -> None:
    """The last MLP feeds nothing but final states, so it skips the tokens whose states are not read."""
    layers: list[Any] = [module for module in backbone.body.modules() if "mlp" in dict(module.named_children())]
    if not (layers and backbone.shares_prefixes):
        return
    layer = layers[-1]
    whole_layer, whole_mlp = layer.forward, layer.mlp.forward

    def at(places: Tensor, states: Tensor) -> Tensor:
        results = whole_mlp(states.index_select(1, places))
        return results.new_zeros(states.shape).index_copy_(1, places, results)

    def pruned(*arguments: Any, read: Tensor | None = None, **options: Any) -> Any:
        layer.mlp.forward = whole_mlp if read is None else partial(at, read)
        return whole_layer(*arguments, **options)

    patch(undo, layer.mlp, "forward", whole_mlp)
    patch(undo, layer, "forward", pruned)


def sparse_embedding_gradients(backbone: Backbone, undo: ExitStack) -> None:
    """On a CPU, filling and adding a whole table of zeros costs a tenth of a backward pass."""
    if backbone.device.type == "cpu":
        for module in backbone.body.modules():
            if isinstance(module, nn.Embedding) and module.weight.requires_grad:
                patch(undo, module, "sparse", True)


def fold_lora(backbone: Backbone, undo: ExitStack) -> None:
    """LoRA is folded into a copy of the weights once an update, if there is room for one."""
    size = sum(layer.inputs * layer.outputs for layer in backbone.layers if layer.factors)
    if size and backbone.memory.can_fold(size * backbone.mode.dtype.itemsize):
        undo.callback(backbone.mode.drop_copies)
        patch(undo, backbone.mode, "folded", True)


def prepack_weights(backbone: Backbone, undo: ExitStack) -> None:
    """On a CPU, a model that never trains holds its weights in oneDNN's layout."""
    if backbone.trains or backbone.device.type != "cpu":
        return
    if backbone.shares_prefixes:
        patch(undo, backbone.mode, "prepacked", True)
        for projection in dict.fromkeys(backbone.projections.values()):
            if projection.layers[0] in backbone.called:
                undo.callback(projection.restore)
                projection.release()
    elif backbone.mode.dtype != torch.float32:  # such a model may read its weights itself, so they stay too
        undo.callback(backbone.mode.drop_copies)
        patch(undo, backbone.mode, "prepacked", True)


def use_flash_attention(backbone: Backbone, undo: ExitStack) -> None:
    if backbone.shares_prefixes and backbone.mode.dtype == torch.bfloat16:
        patch(undo, backbone, "tree_attention", FlashAttention)


def compile_kernels(backbone: Backbone, undo: ExitStack) -> None:
    """Norm, rope and gate."""
    patch(undo, backbone.mode.compiler, "enabled", True)


def checkpoint_layers(backbone: Backbone, undo: ExitStack) -> None:
    for layer in backbone.body.modules():
        if isinstance(layer, GradientCheckpointingLayer):
            patch(undo, layer, "forward", partial(_checkpointed, backbone, layer.forward))


def _checkpointed(backbone: Backbone, forward: Any, *arguments: Any, **options: Any) -> Any:
    def layer(*arguments: Any, **options: Any) -> Any:
        with backbone.running():  # the backward pass repeats this outside the model's call
            return forward(*arguments, **options)

    if not torch.is_grad_enabled():
        return forward(*arguments, **options)
    return checkpoint(layer, *arguments, use_reentrant=False, preserve_rng_state=False, **options)


def _named(backbone: Backbone, suffix: str) -> Iterator[Any]:
    return (module for module in backbone.body.modules() if type(module).__name__.endswith(suffix))


Step = Callable[[Backbone, ExitStack], None]

# These rewrite the computation, so they must first agree with the model's own in fp32.
REWRITES: dict[str, Step] = {
    "Prefix sharing": share_prefixes,
    "Joining of linear layers": join_projections,
    "The fused norm": fuse_norms,
    "The fused rope": fuse_rope,
    "The fused activation": fuse_activations,
    "Pruning of the last layer": prune_last_layer,
}
STORAGE: dict[str, Step] = {
    "The sparse gradient of embeddings": sparse_embedding_gradients,
    "Folding of LoRA": fold_lora,
    "Prepacking of weights": prepack_weights,
}
GPU_KERNELS: dict[str, Step] = {"Flash attention": use_flash_attention, "Compilation": compile_kernels}
