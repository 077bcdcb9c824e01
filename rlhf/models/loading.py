"""Opens models from the Hub or a folder, in fp32, with errors that name the cause."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import torch
from peft import PeftConfig, PeftModel, load_peft_weights
from transformers import AutoConfig, AutoTokenizer, GenerationConfig
from transformers.utils import find_adapter_config_file

from rlhf.data import Codec
from rlhf.errors import UserError
from rlhf.models import private
from rlhf.models.batching import Budget
from rlhf.runtime import allocator

_HEAD_WEIGHTS = (".score.weight", ".classifier.weight", ".classifier.out_proj.weight")


@dataclass(frozen=True)
class Compute:
    """Where and how a process runs its models."""

    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    micro_batch_tokens: int | None = None
    kv_cache_tokens: int | None = None
    activation_checkpointing: bool = False
    speedups: bool = True
    trust_remote_code: bool = False
    say: Callable[[str], None] = field(default=lambda message: None, repr=False)

    @cached_property
    def budget(self) -> Budget:
        return Budget(self.micro_batch_tokens or 1024, self.say)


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


def load_model(auto_class: Any, name: str, compute: Compute, **overrides: Any) -> tuple[Any, set[str]]:
    """The frozen model, with dropout off, and the names of the weights that its files lacked.

    A peft adapter comes back merged into its base, so that it is part of the reference.
    """
    allocator.for_whole_models()
    with _loading(name), private.unmapped_files():
        base = adapter_base(name)
        if base:  # an adapter that brings a classifier's head says nowhere else how many labels it has
            heads = [w for key, w in load_peft_weights(name, "cpu").items() if key.endswith(_HEAD_WEIGHTS)]
            overrides = ({"num_labels": len(heads[0])} if heads else {}) | overrides
        model, info = auto_class.from_pretrained(
            base or name,
            dtype=torch.float32,
            output_loading_info=True,
            trust_remote_code=compute.trust_remote_code,
            **overrides,
        )
        missing = set(info["missing_keys"]) | {key for key, *_ in info["mismatched_keys"]}
        if base:
            if getattr(PeftConfig.from_pretrained(name), "trainable_token_indices", None):
                make_room(model, load_tokenizer(name, compute))
            adapted = PeftModel.from_pretrained(model, name)
            saved = adapted.active_peft_config.modules_to_save or ()
            missing = {key for key in missing if not any(module in key for module in saved)}
            model = adapted.merge_and_unload()
            vars(model).pop("peft_config", None)
    return model.to(compute.device).eval().requires_grad_(False), missing
