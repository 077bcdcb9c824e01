"""Takes a loaded model to its final form: chooses its precision, and applies each speed-up that passes the check."""

from collections.abc import Mapping
from contextlib import ExitStack, nullcontext
from functools import partial

import torch
from torch import Tensor, nn

from rlhf.distributed.sharding import shard
from rlhf.errors import UserError
from rlhf.kernels.attention import PLAIN_KEYS
from rlhf.kernels.rounding import rounded
from rlhf.models.backbone import Backbone
from rlhf.models.compute import Compute
from rlhf.models.probe import Probe
from rlhf.models.speedups import GPU_KERNELS, REWRITES, STORAGE, Step, checkpoint_layers, share_prefixes
from rlhf.models.verification import EXACT, Speedup, in_fp32, keep_passing, reason
from rlhf.runtime import allocator

_CLOSE = 0.04  # relative error of bf16's states, beyond which `auto` stays in fp32
_USABLE = 0.25  # the same for when bf16 was asked for
_GRADIENT_SLACK = 4  # a gradient has crossed every layer twice


def prepare(probe: Probe, compute: Compute, *, may_share_prefixes: bool = True) -> Backbone:
    """Until the precision is chosen, no weight is changed and no copy kept."""
    if compute.mesh is not None:
        trainable = [weight for weight in probe.model.parameters() if weight.requires_grad]
        with allocator.whole_models():
            shard(trainable, compute.mesh, lambda master, weight: rounded(master, weight.dtype, weight))
    backbone = Backbone(probe, compute)
    mode, model = backbone.mode, backbone.model
    continued = any(up.any() for layer in backbone.layers for up in layer.factors[1:])  # a new adapter changes nothing
    mode.compiler.on_failure = lambda error: backbone.report("Compilation", reason(error))
    for module, projection in backbone.projections.items():
        module.forward = projection
    for module in backbone.body.modules():
        if isinstance(module, nn.Embedding):  # the residual stream stays in fp32
            module.register_forward_hook(lambda module, inputs, states: states.float())

    def exact_excess() -> float:
        with in_fp32(model):
            return probe.errors(backbone.hidden)[0] / EXACT

    def final_excess() -> float:
        states, gradient = probe.errors(backbone.hidden, backward=backbone.trains)
        return max(states, gradient / _GRADIENT_SLACK) / backbone.tolerance

    def bound(steps: Mapping[str, Step]) -> dict[str, Speedup]:
        wanted = (name for name, step in steps.items() if may_share_prefixes or step is not share_prefixes)
        return {name: partial(steps[name], backbone) for name in wanted if compute.speedups}

    try:
        mode.keeps_copies = False
        with ExitStack() as undo:
            with nullcontext() if continued else backbone.without_adapter():
                rewrites = keep_passing(bound(REWRITES), exact_excess, undo, backbone.report)
                _choose_precision(backbone, compute)
            backbone.called = {layer for each in backbone.projections.values() if each.used for layer in each.layers}
            padded = not backbone.shares_prefixes
        mode.keeps_copies = True
        _convert_frozen_weights(backbone)
        if padded and not compute.on_gpu and mode.dtype == torch.bfloat16 and backbone.context <= PLAIN_KEYS:
            model.set_attn_implementation("eager")  # faster there than the fused kernel
        final = rewrites | bound(STORAGE | (GPU_KERNELS if compute.on_gpu else {}))
        if compute.activation_checkpointing:  # last, so that it repeats a layer with all its changes
            final["Activation checkpointing"] = partial(checkpoint_layers, backbone)
        keep_passing(final, final_excess, ExitStack(), backbone.report)
    except NotImplementedError as error:
        advice = " in bf16, so set precision to fp32" if mode.dtype == torch.bfloat16 else ""
        raise UserError(f"{model.name_or_path} is not supported{advice}: {error}") from error
    except torch.OutOfMemoryError:
        raise UserError(f"{model.name_or_path} does not fit in GPU memory in {mode.dtype}") from None
    compute.memory.add(model, _token_bytes(backbone, compute.activation_checkpointing))
    allocator.return_unused()
    return backbone


def _choose_precision(backbone: Backbone, compute: Compute) -> None:
    if not compute.tries_bf16(backbone.model.config):
        return
    backbone.mode.dtype, asked = torch.bfloat16, compute.precision == "bf16"
    try:
        error = backbone.probe.typical_error(backbone.hidden)
        problem = f"its states are {error:.0%} from those in fp32"
    except Exception as failure:  # an operation or a card without bf16
        error, problem = torch.inf, reason(failure)
    if error > (_USABLE if asked else _CLOSE):
        backbone.mode.dtype = torch.float32
        backbone.report("bf16", problem)
        return
    if error > _CLOSE:
        compute.say(f"{backbone.name} runs in bf16 as asked, though {problem}.")
    backbone.tolerance = 2 * error + 0.01


def _convert_frozen_weights(backbone: Backbone) -> None:
    """Embeddings lose no bits. The other frozen weights, and sharded ones, take the compute type or fp32."""
    model, dtype = backbone.model, backbone.mode.dtype
    for layer in backbone.called:
        if backbone.mode.sharded or not layer.weight.requires_grad:
            layer.weight.data = layer.value(dtype, adapter=False)
    embeddings = [module for module in model.modules() if isinstance(module, nn.Embedding)]
    kept = {each.weight for each in (*embeddings, model.get_output_embeddings()) if each is not None}
    for table in (each.weight for each in embeddings if type(each) is nn.Embedding and not backbone.trains):
        if table.dtype != dtype == model.config.dtype and _holds_exactly(table, dtype):
            table.data = table.data.to(dtype)
    for weight in model.parameters():
        if weight.dtype != dtype and (dtype == torch.float32 or weight not in kept):
            weight.data = weight.data.float()


def _holds_exactly(weight: Tensor, dtype: torch.dtype) -> bool:
    return all(torch.equal(part.to(dtype).to(part.dtype), part) for part in weight.chunk(64))


def _token_bytes(backbone: Backbone, checkpointing: bool) -> int:
    """About what a pass holds for each token: as much as the inputs and outputs of its linear layers."""
    projections = dict.fromkeys(backbone.projections.values())
    whole = backbone.mode.dtype.itemsize * sum(each.layers[0].inputs + sum(each.widths) for each in projections)
    layers, width = getattr(backbone.config, "num_hidden_layers", 1), backbone.probe.states.shape[1]
    working = 2 * whole // layers
    if not backbone.trains:
        return working
    return working + (torch.float32.itemsize * width * layers if checkpointing else whole)
