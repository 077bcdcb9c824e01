"""Opens models from the Hub or a folder, with errors that name the cause."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch
from peft import PeftConfig, PeftModel, load_peft_weights
from transformers import AutoConfig, AutoTokenizer, GenerationConfig
from transformers.utils import find_adapter_config_file

from rlhf.data import Codec
from rlhf.errors import UserError
from rlhf.kernels import private
from rlhf.kernels.rounding import rounded
from rlhf.models.compute import Compute
from rlhf.runtime import allocator

_HEAD_WEIGHTS = (".score.weight", ".classifier.weight", ".classifier.out_proj.weight")


@contextmanager
def _loading(name: str) -> Iterator[None]:
    if not Path(name).exists() and (Path(name).is_absolute() or name.startswith(".") or name.count("/") > 1):
        raise UserError(f"cannot load the model {name}: there is no such folder")
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # transformers, the Hub client and safetensors each raise their own kinds
        cause = str(error).strip().splitlines()[0] if str(error).strip() else type(error).__name__
        raise UserError(f"cannot load the model {name}: {cause}") from error


def adapter_base(name: str) -> str | None:
    return (_adapter_base.__wrapped__ if Path(name).exists() else _adapter_base)(name)


@cache  # for a Hub name, each call is a request
def _adapter_base(name: str) -> str | None:
    return PeftConfig.from_pretrained(name).base_model_name_or_path if find_adapter_config_file(name) else None


def load_config(name: str, compute: Compute) -> Any:
    with _loading(name):
        return AutoConfig.from_pretrained(adapter_base(name) or name, trust_remote_code=compute.trust_remote_code)


def load_tokenizer(name: str, compute: Compute) -> Any:
    with _loading(name):
        bare_adapter = (base := adapter_base(name)) and not (Path(name) / "tokenizer_config.json").exists()
        source = base if bare_adapter else name
        tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=compute.trust_remote_code)
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder):
        raise UserError(f"cannot load the model {name}: it has no tokenizer files")
    return tokenizer


def check_same_vocabulary(name: str, reference: str, compute: Compute) -> None:
    if load_tokenizer(name, compute).get_vocab() != load_tokenizer(reference, compute).get_vocab():
        raise UserError(f"{name} and the reference {reference} have different vocabularies")


def short_name(model: str) -> str:
    """A model that a run exported goes by the run's name."""
    path = Path(model)
    return path.parent.name if path.name in ("model", "adapter") else path.name


def load_text_side(name: str, compute: Compute, **options: Any) -> tuple[Codec, int]:
    """A causal model's codec, with every stop token that it declares, and its context length. Reads no weights."""
    config, tokenizer = load_config(name, compute).get_text_config(), load_tokenizer(name, compute)
    declared = [getattr(config, "eos_token_id", None)]
    with suppress(OSError):  # a model need not have a generation config
        declared.append(GenerationConfig.from_pretrained(adapter_base(name) or name).eos_token_id)
    stops = [token for ids in declared if ids is not None for token in ([ids] if isinstance(ids, int) else ids)]
    return Codec(tokenizer, stop_ids=stops, **options), context_length(config, tokenizer)


def context_length(config: Any, tokenizer: Any) -> int:
    limit = getattr(config, "max_position_embeddings", None) or 2**20
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        # Past this length the model changes the angles of all positions, so results would depend on the batch.
        limit = rope.get("original_max_position_embeddings", limit)
    # RoBERTa counts two reserved positions that its tokenizer leaves out.
    return tokenizer.model_max_length if limit - 2 == tokenizer.model_max_length else limit


def make_room(model: Any, tokenizer: Any) -> None:
    """Gives the tokens that a chat template added their rows in the embeddings."""
    if len(tokenizer) > len(model.get_input_embeddings().weight):
        model.resize_token_embeddings(len(tokenizer))


def load_model(
    auto_class: Any, name: str, compute: Compute, *, lora_rank: int | None = None, **overrides: Any
) -> tuple[Any, set[str]]:
    """The frozen model, with dropout off, and the names of the weights that its files lacked.

    If it is to run in bf16 with frozen matrices, they keep the type of their files, and go straight to the device.
    All else is in fp32. A peft adapter comes back merged into its base, so that it is part of the reference.
    """
    with _loading(name), private.unmapped_files(), allocator.whole_models():
        base, config = adapter_base(name), load_config(name, compute)
        if base:  # an adapter that brings a classifier's head says nowhere else how many labels it has
            heads = [w for key, w in load_peft_weights(name, "cpu").items() if key.endswith(_HEAD_WEIGHTS)]
            overrides = ({"num_labels": len(heads[0])} if heads else {}) | overrides
        small = compute.tries_bf16(config) and lora_rank != 0
        options = {"ignore_mismatched_sizes": overrides.pop("ignore_mismatched_sizes", False)}
        config.update({"dtype": None, **overrides})  # the files know their type, and a config can be wrong about it
        if getattr(config.get_text_config(), "attn_logit_softcapping", None):
            options["attn_implementation"] = "eager"  # the default kernel leaves the cap out
        model, info = auto_class.from_pretrained(
            base or name,
            config=config,
            dtype="auto" if small and not base else torch.float32,
            device_map=None if base or not compute.on_gpu else {"": compute.device},
            output_loading_info=True,
            trust_remote_code=compute.trust_remote_code,
            **options,
        )
        missing = set(info["missing_keys"]) | {key for key, *_ in info["mismatched_keys"]}
        stored = _stored_type(model, missing) if base or lora_rank is not None else model.dtype
        if base:
            model, missing = _merged(model, missing, name, compute)
        model.config.dtype = stored
        for weight in model.parameters():
            if weight.dim() < 2:
                weight.data = weight.data.float()
            elif base and small and stored != torch.float32:
                weight.data = rounded(weight.data, torch.bfloat16)
        return model.to(compute.device).eval().requires_grad_(False), missing


def _stored_type(model: Any, missing: set[str]) -> torch.dtype:
    """The smallest type that holds the checkpoint's matrices exactly. The export takes it."""
    if model.dtype != torch.float32:
        return model.dtype
    matrices = [weight.data for name, weight in model.named_parameters() if weight.dim() > 1 and name not in missing]
    for dtype in (torch.bfloat16, torch.float16):
        if all(torch.equal(row.to(dtype).float(), row) for matrix in matrices for row in (matrix[0], matrix[-1])):
            return dtype
    return torch.float32


def _merged(model: Any, missing: set[str], adapter: str, compute: Compute) -> tuple[Any, set[str]]:
    if getattr(PeftConfig.from_pretrained(adapter), "trainable_token_indices", None):
        make_room(model, load_tokenizer(adapter, compute))
    adapted = PeftModel.from_pretrained(model, adapter, torch_device="cpu")
    saved = adapted.active_peft_config.modules_to_save or ()
    model = adapted.merge_and_unload()
    vars(model).pop("peft_config", None)
    return model, {key for key in missing if not any(module in key for module in saved)}
