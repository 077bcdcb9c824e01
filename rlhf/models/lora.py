"""Which layers get LoRA, and which of peft's options for it the engine follows."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, fields
from typing import Any

from peft import LoraConfig
from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING

from rlhf.errors import UserError
from rlhf.models.linear import LINEAR_TYPES

ALL_LINEAR, PEFT_DEFAULT = "all-linear", "peft-default"
_ALWAYS_FOLLOWED = {
    *("r", "lora_alpha", "use_rslora", "target_modules", "fan_in_fan_out", "task_type", "inference_mode"),
    *("peft_type", "peft_version", "auto_mapping", "base_model_name_or_path", "revision", "runtime_config"),
}


@dataclass(frozen=True)
class Lora:
    """What trains: an update of this `rank` to some linear layers, or with rank 0 all weights.

    The update is scaled by `alpha` / `rank`, which is 2 by default. `targets` are peft's `target_modules`: names, or
    one regular expression. With `continues`, the model is a peft adapter, whose own factors, ranks and scales go on.
    """

    rank: int
    alpha: float | None = None
    targets: Sequence[str] = ()
    continues: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "targets", (self.targets,) if isinstance(self.targets, str) else tuple(self.targets))
        if self.continues and not self.rank:
            raise UserError("lora_rank 0 trains all weights, so it cannot continue an adapter")

    def config(self, model: Any) -> LoraConfig:
        """For a new adapter on `model`."""
        alpha = 2 * self.rank if self.alpha is None else self.alpha
        return LoraConfig(r=self.rank, lora_alpha=alpha, target_modules=_targeted(model, self.targets))


def text_layers(model: Any) -> list[str]:
    """The linear layers that text passes through before the head. Only these can train with LoRA."""
    multimodal = model.config is not model.config.get_text_config()
    body = set((model.get_decoder() if multimodal else model.base_model).modules())
    return [name for name, module in model.named_modules() if module in body and type(module) in LINEAR_TYPES]


def other_options(config: LoraConfig, followed: Collection[str] = ()) -> dict[str, Any]:
    """The options that are not at their defaults, apart from rank, scale, targets and those that are `followed`."""
    plain = LoraConfig()
    given = {each.name: getattr(config, each.name) for each in fields(plain) if each.name not in _ALWAYS_FOLLOWED}
    return {
        name: value
        for name, value in given.items()
        if name not in followed and value not in (getattr(plain, name), None, [], {})
    }


def _targeted(model: Any, targets: Sequence[str]) -> list[str]:
    layers = text_layers(model)
    choices = f"Its linear layers are {', '.join(dict.fromkeys(name.rpartition('.')[2] for name in layers))}"
    if targets in ((), (ALL_LINEAR,)):
        return layers
    if targets == (PEFT_DEFAULT,):
        targets = TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING.get(model.config.model_type, ())
        if not targets:
            raise UserError(f"peft has no default targets for {model.name_or_path}, so name them. {choices}.")
    chosen: set[str] = set()
    for target in targets:
        pattern = _pattern(target)
        matched = {name: module for name, module in model.named_modules() if name and pattern.fullmatch(name)}
        # As with all-linear, a vision tower's layers of the same name are left out.
        unsuitable = [name for name, module in matched.items() if type(module) not in LINEAR_TYPES]
        unsuitable += [name for name, module in matched.items() if module in model.children()]
        if unsuitable or not matched.keys() & layers:
            found = next(iter(unsuitable or matched), None)
            problem = f"matches {found}, which LoRA cannot train here," if found else "matches no layer"
            raise UserError(
                f"the LoRA target {target!r} {problem} in {model.name_or_path}. {choices}, as in {layers[0]}."
            )
        chosen |= matched.keys()
    return [name for name in layers if name in chosen]


def _pattern(target: str) -> re.Pattern[str]:
    """As in peft, a name matches the end of a layer's path, and a regular expression all of it."""
    try:
        return re.compile(rf"(.*\.)?{re.escape(target)}" if re.fullmatch(r"[\w.]+", target) else target)
    except re.error as error:
        raise UserError(f"the LoRA target {target!r} is neither a name nor a regular expression: {error}") from error
