"""Merges a peft adapter into its base, checked against peft, or attaches it to go on training."""

import re
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel, load_peft_weights, set_peft_model_state_dict
from peft.tuners.trainable_tokens import TrainableTokensLayer
from peft.tuners.tuners_utils import BaseTuner, BaseTunerLayer, check_target_module_exists
from peft.utils.other import get_pattern_key
from torch import Tensor, nn

from rlhf.errors import UserError
from rlhf.models.keys import OTHER_MODALITY, in_body, listed
from rlhf.models.lora import other_options
from rlhf.models.sources import adapter_config
from rlhf.models.verification import EXACT

PREFIX = "base_model.model."
_HEAD = re.compile(r"(score|classifier|classifier\.out_proj)\.weight")
_CHECKED_IDS = range(5, 13)
_FACTOR = re.compile(r".*\.(lora_[AB]\.weight|trainable_tokens_delta)")
_CONTINUED_OPTIONS = {
    *("rank_pattern", "alpha_pattern", "exclude_modules", "layers_to_transform", "layers_pattern", "lora_dropout"),
    *("trainable_token_indices", "ensure_weight_tying", "modules_to_save", "eva_config"),
}
_PLAIN_STARTS = (True, False, "gaussian", "orthogonal", "eva")  # the others change the base's weights too


def read_weights(name: str) -> dict[str, Tensor]:
    """An adapter's weights, under the names of the model that it was trained on."""
    if Path(name).is_dir() and not any(Path(name).glob("adapter_model.*")):  # peft would take it for a Hub name
        raise UserError(f"the adapter {name} has no adapter_model.safetensors")
    weights = {key.removeprefix(PREFIX): weight for key, weight in load_peft_weights(name, "cpu").items()}
    if broken := [key for key, weight in weights.items() if not weight.isfinite().all()]:
        raise UserError(f"the adapter {name} has NaN or infinite values in {listed(broken)}")
    return weights


def label_count(weights: dict[str, Tensor]) -> int | None:
    """An adapter that brings a classifier's head says nowhere else how many labels it has."""
    return next((len(weight) for key, weight in weights.items() if _HEAD.fullmatch(key)), None)


@torch.no_grad()
def merge(model: Any, name: str, config: Any, weights: dict[str, Tensor], tokens: int) -> set[str]:
    """Changes `model` in place, and returns the names of the weights that the adapter replaced whole.

    `tokens` is the size of the adapter's own tokenizer, if it has one. A head of another size is left out.
    """
    weights = _remapped(model, config, weights)
    _resize_embeddings(model, weights, tokens)
    shapes = {key: weight.shape for key, weight in model.named_parameters()}
    config.task_type, config.inference_mode = None, True  # a task's class only adds to `forward` and `generate`
    adapted = PeftModel(model, config).eval()
    if not isinstance(adapted.base_model, BaseTuner):
        raise UserError(f"{name} is a {config.peft_type.value} adapter, which cannot be merged into its base")
    load_into(adapted, name, weights)

    ids = torch.tensor([_CHECKED_IDS], device=model.device)
    expected = adapted(input_ids=ids).logits
    _untie(model, every_layer=bool(getattr(config, "layer_replication", None)))
    adapted.merge_and_unload()
    if not torch.allclose(model(input_ids=ids).logits, expected, rtol=EXACT, atol=EXACT):
        raise UserError(
            f"the adapter {name} is not supported: merged into its base, it gives other outputs than in peft"
        )
    head = model.get_output_embeddings()
    if head is not None and head.weight is not model.get_input_embeddings().weight:
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
    return {key for key, weight in weights.items() if shapes.get(key) == weight.shape}


@torch.no_grad()
def fit_base(model: Any, name: str, config: Any, weights: dict[str, Tensor], tokens: int) -> set[str]:
    """As `merge`, for an adapter that is to be continued: `model` gets its vocabulary and head, but not its factors."""
    if config.peft_type != "LORA":
        raise not_continued(name, f"its type is {config.peft_type.value}, and only LoRA trains here")
    plain_start = {"init_lora_weights"} if config.init_lora_weights in _PLAIN_STARTS else set()
    if others := other_options(config, _CONTINUED_OPTIONS | plain_start):
        raise not_continued(name, "it sets " + ", ".join(f"{option}={value!r}" for option, value in others.items()))
    whole = {key: weight for key, weight in _remapped(model, config, weights).items() if not _FACTOR.fullmatch(key)}
    own = dict(model.named_parameters())
    if unsuitable := [key for key in whole if model.can_generate() or key not in own or in_body(model, key)]:
        raise not_continued(name, f"it holds {listed(unsuitable)}, and only LoRA on linear layers trains here")
    _resize_embeddings(model, {}, tokens)
    head = {key for key, weight in whole.items() if own[key].shape == weight.shape}
    for key in head:
        own[key].data = whole[key].to(model.device, torch.float32)
    return head


def read_factors(model: Any, name: str) -> tuple[Any, dict[str, Tensor]]:
    """The config and the weights of an adapter that `fit_base` left out of `model`."""
    config = adapter_config(name)
    weights = _remapped(model, config, read_weights(name))
    if config.modules_to_save:  # that is the head, whose layers peft then passes over
        body = dict(model.base_model.named_modules(prefix=model.base_model_prefix))
        config.target_modules = {layer for layer in body if check_target_module_exists(config, layer)}
    config.inference_mode, config.modules_to_save, config.init_lora_weights = False, None, True
    return config, {key: weight for key, weight in weights.items() if _FACTOR.fullmatch(key)}


def not_continued(name: str, why: str) -> UserError:
    return UserError(f"the adapter {name} cannot be continued: {why}. Train a new adapter on top of it instead.")


@torch.no_grad()
def grow_embeddings(model: Any, rows: int) -> None:
    """New rows start at the mean of the old ones. Transformers would add noise, and two loads would then differ."""
    old = len(model.get_input_embeddings().weight)
    model.resize_token_embeddings(rows, mean_resizing=False)
    for layer in filter(None, (model.get_input_embeddings(), model.get_output_embeddings())):
        for weight in layer.parameters():
            weight[old:] = weight[:old].mean(0)


def _renaming(model: Any) -> Callable[[str], str]:
    """From a name in another class of the same checkpoint, such as the bare or the multimodal one, to this model's."""
    path = re.compile(rf"((?:(?:model|language_model|{model.base_model_prefix})\.)*)([^.]*)(.*)")
    modules = dict(model.named_modules())
    parts = {match[2]: name for name in modules if (match := path.match(name)) and not match[3]}

    def renamed(name: str) -> str:
        ((wrappers, part, rest),) = path.findall(name)[:1]
        return name if wrappers + part in modules or part not in parts else parts[part] + rest

    return renamed


def _remapped(model: Any, config: Any, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """The weights under this model's names, to which the config's targets are changed too."""
    if model.config is model.config.get_text_config():
        weights = {key: weight for key, weight in weights.items() if not OTHER_MODALITY.search(key)}
    renamed = _renaming(model)
    if all(renamed(key) == key for key in weights):
        return weights
    layers = {key.partition(".lora_")[0] for key in weights if ".lora_" in key}
    if targets := getattr(config, "target_modules", None):
        config.target_modules = set(map(renamed, layers if isinstance(targets, str) else targets))
    for patterns in filter(None, (getattr(config, field, None) for field in ("rank_pattern", "alpha_pattern"))):
        found = {layer: get_pattern_key(patterns, layer) for layer in layers}
        patterns |= {renamed(layer): patterns[key] for layer, key in found.items() if key in patterns}
    return {renamed(key): weight for key, weight in weights.items()}


def _resize_embeddings(model: Any, weights: dict[str, Tensor], tokens: int) -> None:
    """To the size that the adapter saved them in, or else to that of its tokenizer, if that is larger."""
    embeddings = model.get_input_embeddings()
    name = next(name for name, module in model.named_modules() if module is embeddings)
    keys = (f"{name}.{wrapper}weight" for wrapper in ("", "base_layer.", "token_adapter.base_layer."))
    saved = next((weights[key] for key in keys if key in weights), None)
    rows = max(tokens, len(embeddings.weight)) if saved is None else len(saved)
    if rows != len(embeddings.weight):
        grow_embeddings(model, rows)


def load_into(adapted: Any, name: str, weights: dict[str, Tensor]) -> None:
    """Every weight of the file has to find its layer, and every adapted layer its weights."""
    problem = f"the adapter {name} does not fit {type(adapted.get_base_model()).__name__}"
    state = {PREFIX + key: weight for key, weight in weights.items()}
    other_head = label_count(weights) not in (None, adapted.config.num_labels)
    try:
        result = set_peft_model_state_dict(adapted, state, ignore_mismatched_sizes=other_head)
    except KeyError as error:
        raise UserError(f"{problem}: it lacks the weight {error.args[0].removeprefix(PREFIX)}") from error
    # With grown embeddings, peft saves a module of `modules_to_save` a second time, and does not read that copy.
    if unexpected := [_as_saved(key) for key in result.unexpected_keys if ".modules_to_save." not in key]:
        raise UserError(f"{problem}, which has no place for {listed(unexpected)}")
    absent = set(result.missing_keys)
    parameters = dict(adapted.named_parameters(remove_duplicate=False))
    loaded = {weight for key, weight in parameters.items() if key not in absent}  # some are shared between layers
    missing = [
        _as_saved(key)
        for key, weight in parameters.items()
        if adapted.base_model.prefix in key and weight not in loaded and not OTHER_MODALITY.search(key)
    ]
    if missing:
        raise UserError(f"{problem}: it lacks {listed(missing)}")


def _as_saved(key: str) -> str:
    return key.removeprefix(PREFIX).replace(".default", "")


def _untie(model: Any, *, every_layer: bool) -> None:
    """An adapter changes one layer, so before the merge that layer needs weights that it shares with no other.

    Trained token rows are the exception: peft applies them to both of two tied embeddings.
    """
    holders = Counter(weight.data_ptr() for module in model.modules() for weight in module.parameters(recurse=False))
    adapted = (module for module in model.modules() if isinstance(module, BaseTunerLayer))
    changing = {layer.get_base_layer() for layer in adapted if not isinstance(layer, TrainableTokensLayer)}
    if every_layer:
        changing |= {module for module in model.base_model.modules() if not isinstance(module, nn.Embedding)}
    for module in changing:
        for name, weight in list(module.named_parameters(recurse=False)):
            if holders[weight.data_ptr()] > 1:
                holders[weight.data_ptr()] -= 1
                setattr(module, name, nn.Parameter(weight.clone()))
