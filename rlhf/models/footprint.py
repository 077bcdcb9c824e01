"""The memory that training takes on each device, by arithmetic on a model's shape."""

from dataclasses import dataclass, replace
from typing import Any, Self

from rlhf.distributed.sharding import UNIT_SIZE
from rlhf.models.linear import linear_layers
from rlhf.models.lora import Lora

_FP32 = 4  # bytes
_TRAINED = 4 * _FP32  # a weight, its gradient and Adam's two moments
_JOINED = 2 / 3  # about the share of linear weights in layers that share a matmul
_EXCHANGE_COPIES = 3  # of a gradient while it is summed: itself, the exchange's input, and its result or scratch


@dataclass(frozen=True)
class Shape:
    """Counts of numbers, not of bytes."""

    linear: int  # weights of the body's linear layers
    other: int  # all other weights: embeddings, head, norms, experts
    head: int  # those of the vocabulary head
    largest: int  # of the weight matrices
    factors: int  # LoRA's weights, for each unit of its rank
    activations: int  # what the backward pass needs of each token
    width: int
    layers: int
    cache: int  # keys and values of each token

    @classmethod
    def of(cls, model: Any, lora: Lora) -> Self:
        """`model` may be on the meta device."""
        config, layers = model.config.get_text_config(), linear_layers(model.base_model)
        linear = sum(layer.weight.numel() for layer in layers.values())
        head, width = model.get_output_embeddings(), model.get_input_embeddings().weight.shape[1]
        depth, heads = getattr(config, "num_hidden_layers", 1), getattr(config, "num_attention_heads", 1)
        head_size = getattr(config, "head_dim", None) or width // heads
        targets = map(model.get_submodule, replace(lora, rank=lora.rank or 1).config(model).target_modules or ())
        return cls(
            linear,
            sum(weight.numel() for weight in model.parameters()) - linear,
            0 if head is None else head.weight.numel(),
            max(weight.numel() for weight in model.parameters()),
            sum(sum(module.weight.shape) for module in targets),
            sum(layer.inputs + layer.outputs for layer in layers.values()),
            width,
            depth,
            2 * depth * (getattr(config, "num_key_value_heads", None) or heads) * head_size,
        )


@dataclass(frozen=True)
class Plan:
    """What a job does with a model of some shape. `shards` is 0 if every process holds all that trains."""

    lora_rank: int = 0
    shards: int = 0
    bf16: bool = True
    on_gpu: bool = True
    micro_batch_tokens: int = 1024
    checkpointing: bool = False
    cache_tokens: int = 0  # 0 if nothing is sampled
    anchored: bool = False  # there is a KL to the start, which LoRA has for free
    critic: bool = False  # a separate one of this shape


@dataclass(frozen=True)
class Footprint:
    """Bytes. The first two are held throughout, and a job cannot do with less."""

    models: float
    training: float  # trainable weights in fp32, with their gradients and Adam's state
    passes: float  # activations, gradients on their way, and the KV cache

    @property
    def lasting(self) -> float:
        return self.models + self.training

    @property
    def peak(self) -> float:
        return self.lasting + self.passes


def estimate(shape: Shape, plan: Plan) -> Footprint:
    size, trained_models = 2 if plan.bf16 else _FP32, 1 + plan.critic
    weights = shape.linear + shape.other
    trainable = shape.factors * plan.lora_rank or weights
    head = size * shape.head * (plan.bf16 or not plan.on_gpu)  # its centred or prepacked copy

    body: float
    if plan.lora_rank:  # a CPU always folds LoRA into a copy, and a GPU only if it has room
        body = size * (weights + shape.linear * (not plan.on_gpu)) + _FP32 * trainable * bool(plan.shards)
    elif plan.shards:
        body = size * shape.linear + _FP32 * shape.other
    else:
        body = size * shape.linear * (1 if plan.bf16 else _JOINED)
    frozen = plan.anchored and not plan.lora_rank
    models = trained_models * body + head * (1 if plan.on_gpu else 2) + frozen * (size * weights + head)

    token = size * shape.activations
    if plan.checkpointing:
        token = _FP32 * shape.width * shape.layers + 2 * token // shape.layers
    update = trained_models * token * plan.micro_batch_tokens
    if plan.shards and not plan.lora_rank:
        exchange = _FP32 * _EXCHANGE_COPIES * max(shape.largest, min(UNIT_SIZE, weights))
        # A GPU frees the exchange's buffers, and a CPU keeps them.
        update = max(update + _FP32 * shape.head, exchange) if plan.on_gpu else update + exchange
    sampling = size * shape.cache * plan.cache_tokens
    if plan.cache_tokens and not (plan.on_gpu or plan.lora_rank):
        sampling += size * shape.linear  # in oneDNN's layout
    return Footprint(models, trained_models * _TRAINED * trainable / (plan.shards or 1), max(update, sampling))
