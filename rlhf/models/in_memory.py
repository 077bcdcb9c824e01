"""Turns a caller's loaded model into a folder, and a peft config into settings. Neither object is changed."""

import hashlib
import json
import re
from copy import copy, deepcopy
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_model_status, get_peft_model_state_dict
from peft.tuners.tuners_utils import BaseTunerLayer
from safetensors.torch import save_file
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel

from rlhf.errors import UserError
from rlhf.kernels import private
from rlhf.models.adapters import PREFIX
from rlhf.models.compute import Compute
from rlhf.models.export import Export
from rlhf.models.loading import load_tokenizer
from rlhf.models.lora import PEFT_DEFAULT, other_options
from rlhf.models.sources import loading

_WRAPPER = re.compile(r"\.(token_adapter|base_layer|original_module)(?=\.)")


def settings_of(config: Any) -> dict[str, Any]:
    """The settings that train what peft would train with this `LoraConfig`."""
    if not isinstance(config, LoraConfig) or config.peft_type != "LORA":
        raise UserError(f"only a LoraConfig is supported, and not a {type(config).__name__}")
    if others := other_options(config):
        named = ", ".join(f"{name}={value!r}" for name, value in others.items())
        why = " Dropout is always off here: with it, the policy that trains would not be the one that sampled."
        raise UserError(f"the LoraConfig sets {named}, which rlhf does not support.{why * ('lora_dropout' in others)}")
    targets = config.target_modules or PEFT_DEFAULT
    return {
        "lora_rank": config.r,
        "lora_alpha": config.lora_alpha * (config.r**0.5 if config.use_rslora else 1),  # rsLoRA divides by √r, not r
        "lora_targets": [targets] if isinstance(targets, str) else sorted(targets),
    }


def digest(model: Any, tokenizer: Any = None) -> str:
    """A hash of every weight, of the configs and of the tokenizer."""
    base, adapter = _parts(model)
    tokenizer = _tokenizer(base, tokenizer)
    described = [
        base.config.to_json_string(),
        base.generation_config.to_json_string() if base.can_generate() else None,
        adapter and model.peft_config[adapter].to_dict(),
        [tokenizer.get_vocab(), tokenizer.special_tokens_map, tokenizer.chat_template, tokenizer("a")["input_ids"]],
    ]
    text = json.dumps(described, sort_keys=True, default=lambda each: sorted(each) if type(each) is set else str(each))
    hashed = hashlib.sha256(text.encode())
    for name, weight in base.state_dict().items():
        hashed.update(f"{name} {weight.dtype} {list(weight.shape)}".encode())
        hashed.update(weight.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return hashed.hexdigest()


def write(model: Any, tokenizer: Any, folder: Path) -> None:
    """Without a `tokenizer`, the model's name gives it.

    A peft model is written as an adapter. If its base differs from the files that it came from, that is written to
    `folder`/base, which the adapter names by its absolute path.
    """
    base, adapter = _parts(model)
    tokenizer, folder = _tokenizer(base, tokenizer), Path(folder).resolve()
    tokenizer.save_pretrained(folder)
    if adapter is None:
        _write_whole(base, base.state_dict(), folder)
        return
    config = deepcopy(model.peft_config[adapter])
    own = {name: each for name, each in base.state_dict().items() if not model.peft_config.keys() & name.split(".")}
    state = {_WRAPPER.sub("", name): weight for name, weight in own.items()}
    config.base_model_name_or_path = base.name_or_path
    if not _is_as_stored(base, state, config):
        _write_whole(base, state, folder / "base")
        tokenizer.save_pretrained(folder / "base")
        config.base_model_name_or_path, config.revision = str(folder / "base"), None
        if isinstance(config, LoraConfig):  # what these do to a base has been done to this one
            config.init_lora_weights, config.layer_replication = True, None
    weights = get_peft_model_state_dict(model, adapter_name=adapter, save_embedding_layers=False)
    weights = {PREFIX + name.removeprefix(PREFIX): each.cpu().contiguous().clone() for name, each in weights.items()}
    save_file(weights, folder / "adapter_model.safetensors", {"format": "pt"})
    config.save_pretrained(folder)
    _write_generation_config(base, folder)


def _parts(model: Any) -> tuple[Any, str | None]:
    """The transformers model, and the name of the adapter that is active in it."""
    base = model.get_base_model() if isinstance(model, PeftModel) else model
    if not isinstance(base, PreTrainedModel):
        raise UserError(f"a model is a name, a transformers model or a PeftModel, and not a {type(model).__name__}")
    if getattr(base.config, "quantization_config", None) or getattr(base, "is_quantized", False):
        raise UserError("the model is quantised, which rlhf does not support: load it without a quantization_config")
    if any(weight.is_meta for weight in base.parameters()):
        raise UserError("some of the model's weights are offloaded or not loaded: give its name or folder instead")
    if not any(isinstance(module, BaseTunerLayer) for module in base.modules()):
        if base is not model:
            raise UserError(f"a {model.active_peft_config.peft_type.value} adapter cannot be merged into its base")
        return base, None
    status = get_model_status(model)
    if status.enabled is not True or status.merged_adapters or len(status.active_adapters) != 1:
        raise UserError("a peft model needs one active adapter, enabled and not merged. Or give its merge_and_unload()")
    return base, status.active_adapters[0]


def _tokenizer(base: Any, given: Any) -> Any:
    if given is None and not base.name_or_path:
        raise UserError("the model was not loaded from a folder or the Hub, so give its tokenizer too")
    return load_tokenizer(base.name_or_path, Compute()) if given is None else given


def _is_as_stored(base: Any, state: dict[str, Tensor], adapter: Any) -> bool:
    """Whether its name gives this very base. A head that the adapter replaces may differ."""
    try:
        with loading(base.name_or_path), torch.random.fork_rng([]):
            stored = type(base).from_pretrained(base.name_or_path, revision=adapter.revision, dtype=base.dtype)
    except UserError:
        return False
    replaced, found = set(getattr(adapter, "modules_to_save", None) or ()), stored.state_dict()
    configs = [each.config.to_dict() | {"id2label": None, "label2id": None} for each in (stored, base)]
    return (
        configs[0] == configs[1]
        and found.keys() == state.keys()
        and all(name.partition(".")[0] in replaced or torch.equal(found[name], state[name].cpu()) for name in state)
    )


def _write_whole(base: Any, state: dict[str, Tensor], folder: Path) -> None:
    twin = copy(base)  # saving changes a model's config
    twin.config, twin.generation_config = deepcopy(base.config), GenerationConfig()
    private.forget_adapter(twin)
    twin.save_pretrained(folder, state_dict=state)
    _write_generation_config(base, folder)


def _write_generation_config(base: Any, folder: Path) -> None:
    stops = base.generation_config.eos_token_id if base.can_generate() else None
    Export(base, [stops] if isinstance(stops, int) else stops or ()).write_companions(folder)
