"""Opens models from the Hub or a folder, with every weight accounted for."""

from contextlib import suppress
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate import init_empty_weights
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from rlhf.data import Renderer
from rlhf.errors import UserError
from rlhf.kernels import private
from rlhf.kernels.rounding import rounded
from rlhf.models import adapters
from rlhf.models.compute import Compute
from rlhf.models.keys import in_body, listed, unused
from rlhf.models.linear import linear_layers
from rlhf.models.lora import Lora
from rlhf.models.sources import adapter_config, base_of, find_file, loading
from rlhf.runtime import allocator

_NO_LIMIT = 2**20  # tokens
_ONE_OUTPUT = {"num_labels": 1, "problem_type": None}


def adapter_base(name: str) -> str | None:
    return base_of(name)[0] if adapter_config(name) else None


def load_config(name: str, compute: Compute) -> Any:
    with loading(name):
        if (adapter := adapter_config(name)) and adapter.is_prompt_learning:
            raise UserError(
                f"{name} is a {adapter.peft_type.value} adapter, which cannot be merged into its base. "
                "Use an adapter that changes weights, such as LoRA."
            )
        base, revision = base_of(name)
        if adapter and Path(base).is_dir() and adapter_config(base) and not find_file(base, "config.json"):
            raise UserError(f"the base of the adapter {name} is another adapter, {base}: merge that one first")
        return AutoConfig.from_pretrained(base, revision=revision, trust_remote_code=compute.trust_remote_code)


def load_tokenizer(name: str, compute: Compute, **overrides: Any) -> Any:
    with loading(name):
        source, revision = (name, None) if _adapter_has(name, "tokenizer_config.json") else base_of(name)
        tokenizer = AutoTokenizer.from_pretrained(
            source, revision=revision, trust_remote_code=compute.trust_remote_code, **overrides
        )
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder):
        raise UserError(f"cannot load the model {name}: it has no tokenizer files")
    return tokenizer


def _adapter_has(name: str, filename: str) -> bool:
    return bool(adapter_config(name) and find_file(name, filename))


def check_same_vocabulary(name: str, reference: str, compute: Compute) -> None:
    if load_tokenizer(name, compute).get_vocab() != load_tokenizer(reference, compute).get_vocab():
        raise UserError(f"{name} and the reference {reference} have different vocabularies")


def short_name(model: str) -> str:
    """A model that a run exported goes by the run's name."""
    path = Path(model)
    return path.parent.name if path.name in ("model", "adapter") else path.name


def load_text_side(name: str, compute: Compute, **options: Any) -> tuple[Renderer, int]:
    """A causal model's renderer, with every stop token that it declares, and its context length. Reads no weights."""
    config, tokenizer = load_config(name, compute).get_text_config(), load_tokenizer(name, compute)
    declared = [getattr(config, "eos_token_id", None)]
    for source, revision in {base_of(name), (name, None)}:
        with loading(name), suppress(OSError):  # a model need not have a generation config
            declared.append(GenerationConfig.from_pretrained(source, revision=revision).eos_token_id)
    stops = [token for ids in declared if ids is not None for token in ([ids] if isinstance(ids, int) else ids)]
    return Renderer(tokenizer, stop_ids=stops, **options), context_length(config, tokenizer)


def context_length(config: Any, tokenizer: Any) -> int:
    limit = max(getattr(config, "max_position_embeddings", None) or 0, 0) or _NO_LIMIT  # XLNet's is -1
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        # Past this length the model changes the angles of all positions, so results would depend on the batch.
        limit = rope.get("original_max_position_embeddings", limit)
    # RoBERTa counts two reserved positions that its tokenizer leaves out.
    return tokenizer.model_max_length if limit - 2 == tokenizer.model_max_length else limit


def make_room(model: Any, tokenizer: Any) -> None:
    """Gives the tokens that a chat template added their rows in the embeddings."""
    if len(tokenizer) > len(model.get_input_embeddings().weight):
        adapters.grow_embeddings(model, len(tokenizer))


def load_model(
    auto_class: Any, name: str, compute: Compute, *, lora: Lora | None = None, new_head: bool = False
) -> tuple[Any, set[str]]:
    """The frozen model, with dropout off, and the names of the weights that start at random.

    Only with `new_head` may there be any: a classifier then has one output, whatever head its files hold.
    If it is to run in bf16 with frozen matrices, they keep the type of their files, and go straight to the device.
    So do the linear layers of one whose masters are sharded. All else is in fp32.
    A peft adapter comes back merged into its base, so that it is part of the reference.
    If `lora` continues it, its factors are left for `Weights` to attach.
    """
    with loading(name), private.unmapped_files(), allocator.whole_models():
        config, adapter = load_config(name, compute), adapter_config(name)
        if config.is_encoder_decoder and auto_class is not AutoModelForCausalLM:
            raise UserError(f"{name} is an encoder-decoder model; a reward model must be a decoder or an encoder")
        if lora and lora.continues and not adapter:
            raise UserError(f"{name} is not a peft adapter, so there is no adapter to continue")
        merges = bool(adapter) and not (lora and lora.continues)
        weights = adapters.read_weights(name) if adapter else {}
        labels = adapters.label_count(weights)
        if new_head or labels:
            config.update(_ONE_OUTPUT if new_head else {"num_labels": labels})
        # A language model's adapter may change the vocabulary head, so it is merged into a model that has one.
        causal = merges and not labels and (adapter.task_type == "CAUSAL_LM" or "lm_head" in "".join(weights))
        trains_all = bool(lora and lora.rank == 0)
        small = compute.tries_bf16(config) and not (trains_all and (compute.mesh is None or merges))
        loaded_class = AutoModelForCausalLM if causal else auto_class
        model, info = _from_pretrained(loaded_class, name, config, compute, small=small, merges=merges)
        new = set(info["missing_keys"]) | {key for key, *_ in info["mismatched_keys"]}
        stored = _stored_type(model, new) if adapter or lora else model.dtype
        if adapter:
            tokens = len(load_tokenizer(name, compute)) if _adapter_has(name, "tokenizer_config.json") else 0
            new -= (adapters.merge if merges else adapters.fit_base)(model, name, adapter, weights, tokens)
        if causal and auto_class is not AutoModelForCausalLM:
            model = _with_head(auto_class, model, compute)
            new |= {key for key, _ in model.named_parameters() if not in_body(model, key)}
        _check_weights(model, name, auto_class, info, new, new_head=new_head)
        model.config.dtype = stored
        if trains_all and small:
            _buffers_in_fp32(model, loaded_class, compute)
        linear = {layer.weight for layer in linear_layers(model.base_model).values()}
        for weight in model.parameters():
            if weight.dim() < 2 or (trains_all and weight not in linear):
                weight.data = weight.data.float()
            elif merges and small and stored != torch.float32:
                weight.data = rounded(weight.data, torch.bfloat16)
        return model.to(compute.device).eval().requires_grad_(False), new


def _from_pretrained(
    auto_class: Any, name: str, config: Any, compute: Compute, *, small: bool, merges: bool
) -> tuple[Any, Any]:
    base, revision = base_of(name)
    config.dtype = None  # the files know their type, and a config can be wrong about it
    capped = getattr(config.get_text_config(), "attn_logit_softcapping", None)
    return auto_class.from_pretrained(
        base,
        revision=revision,
        config=config,
        dtype="auto" if small and not merges else torch.float32,
        device_map={"": compute.device} if compute.on_gpu and not merges else None,
        ignore_mismatched_sizes=True,  # transformers' own error does not name the weights
        use_kernels=False,  # on a GPU, transformers would fetch kernels from the Hub, into the oracle too
        output_loading_info=True,
        trust_remote_code=compute.trust_remote_code,
        **{"attn_implementation": "eager"} if capped else {},  # the default kernel leaves the cap out
    )


def _buffers_in_fp32(model: Any, auto_class: Any, compute: Compute) -> None:
    """As if the model had loaded in fp32. Gemma, for one, computes the scale of its embeddings in the loaded type."""
    narrow = [name for name, each in model.named_buffers() if each.is_floating_point() and each.dtype != torch.float32]
    if narrow:
        with init_empty_weights(include_buffers=False):
            options = {"dtype": torch.float32, "trust_remote_code": compute.trust_remote_code}
            exact = auto_class.from_config(deepcopy(model.config), **options)
        stored = model.state_dict()
        for name in narrow:
            buffer = model.get_buffer(name)
            buffer.data = (buffer if name in stored else exact.get_buffer(name)).to(buffer.device, torch.float32)


def _with_head(auto_class: Any, source: Any, compute: Compute) -> Any:
    """The very body of `source`, under a new head."""
    source.config.update(_ONE_OUTPUT)  # of a multimodal model, it may have only the text config
    with torch.device("meta"):
        model = auto_class.from_config(source.config, trust_remote_code=compute.trust_remote_code)
    setattr(model, model.base_model_prefix, source.base_model)
    for module in model.modules():
        if any(weight.is_meta for weight in module.parameters(recurse=False)):
            module.to_empty(device=source.device, recurse=False).reset_parameters()
    return model


def _check_weights(model: Any, name: str, auto_class: Any, info: Any, new: set[str], *, new_head: bool) -> None:
    """Refuses a model that is not the one in its files."""
    kind = "a reward model or classifier"
    if auto_class is AutoModelForCausalLM or new_head:
        kind = "a backbone for a reward model" if new_head else "a causal language model"
    own_class = getattr(model.config, "auto_map", {}).get(auto_class.__name__, "").rpartition(".")[2]
    passed_over = own_class not in ("", type(model).__name__) and not hasattr(transformers, own_class)
    advice = f" Its own class is {own_class}: set trust_remote_code to run that." if passed_over else ""
    lacking = {key for key in new if not new_head or in_body(model, key)}
    for key, found, expected in sorted(info["mismatched_keys"]):
        if key in lacking:
            raise UserError(
                f"{name} has {key} in the shape {list(found)}, but its config gives {list(expected)}.{advice}"
            )
    if lacking:
        headless = auto_class is not AutoModelForCausalLM and not any(in_body(model, key) for key in lacking)
        advice = advice or (" Train one with `rlhf reward`." if headless else "")
        raise UserError(f"{name} is not {kind}: it lacks {listed(lacking)}.{advice}")
    if extra := unused(model, info["unexpected_keys"], new_head=new_head):
        raise UserError(f"{name} is not {kind} as {type(model).__name__}, which would drop {listed(extra)}.{advice}")
    if passed_over and auto_class is not AutoModelForCausalLM and own_class in (model.config.architectures or ()):
        raise UserError(f"{name} may not score as {type(model).__name__} does.{advice}")


def _stored_type(model: Any, missing: set[str]) -> torch.dtype:
    """The smallest type that holds the checkpoint's matrices exactly. The export takes it."""
    if model.dtype != torch.float32:
        return model.dtype
    matrices = [weight.data for name, weight in model.named_parameters() if weight.dim() > 1 and name not in missing]
    for dtype in (torch.bfloat16, torch.float16):
        if all(torch.equal(row.to(dtype).float(), row) for matrix in matrices for row in (matrix[0], matrix[-1])):
            return dtype
    return torch.float32
