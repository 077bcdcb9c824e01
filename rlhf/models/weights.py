"""Which of a model's weights train, and the plain transformers model that they add up to."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from rlhf.errors import UserError
from rlhf.kernels.rounding import rounded
from rlhf.models.linear import LINEAR_TYPES, Linear
from rlhf.runtime import allocator


class Weights:
    """`lora_rank` 0 trains everything, and None nothing. Under LoRA, `token_rows` of the embeddings train too."""

    def __init__(self, model: Any, lora_rank: int | None, token_rows: Sequence[int] = ()) -> None:
        self._model, self._adapted = model, None
        self._originals = model.state_dict(keep_vars=True)  # under the names that they have without peft
        self._embeddings = _embeddings(model) if token_rows and lora_rank else {}
        self._stored = model.config.dtype or torch.float32
        for weight in self._embeddings.values():  # peft writes the trained rows into a copy of this type
            weight.data = weight.data.float()
        if lora_rank == 0:
            model.float().requires_grad_(True)
        elif lora_rank:
            body = set(model.base_model.modules())
            linear = {
                name: type(module)
                for name, module in model.named_modules()
                if module in body and type(module) in LINEAR_TYPES
            }
            config = LoraConfig(
                r=lora_rank,
                lora_alpha=2 * lora_rank,
                target_modules=list(linear),
                fan_in_fan_out=Conv1D in linear.values(),
                trainable_token_indices={name: list(token_rows) for name in self._embeddings} or None,
                task_type="CAUSAL_LM" if model.can_generate() else None,
            )
            try:
                self._adapted = get_peft_model(model, config).eval()
            except ValueError as error:
                raise UserError(f"LoRA does not suit this model, so set lora_rank to 0: {error}") from error

    @property
    def trainable(self) -> dict[str, nn.Parameter]:
        return {name: weight for name, weight in self._model.named_parameters() if weight.requires_grad}

    @torch.no_grad()
    def save(self, folder: Path, layers: Sequence[Linear], compute_type: torch.dtype) -> None:
        """Writes the merged model in the type of its checkpoint, and leaves the live one untouched.

        Linear layers get the very values that training multiplied by, so serving them in bf16 loses nothing.
        """
        assert self.trainable, "a model loaded for use only has given up its own weights"
        by_weight = {layer.weight: layer for layer in layers}
        with_rows: dict[Tensor, Any]
        with_rows = {weight: self._model.get_submodule(name) for name, weight in self._embeddings.items()}

        @cache  # tied weights have to stay one tensor
        def exported(weight: Tensor) -> Tensor:
            if weight in by_weight:
                value = by_weight[weight].value(compute_type, adapter=True)
            elif weight in with_rows:
                value = with_rows[weight].weight
            elif weight.dim() < 2 and not weight.requires_grad:  # a checkpoint may keep a few of these in fp32
                fits = weight.is_floating_point() and torch.equal(weight.to(self._stored).to(weight.dtype), weight)
                return weight.detach().to("cpu", self._stored if fits else weight.dtype)
            else:
                value = weight
            return (rounded(value.detach(), self._stored) if value.is_floating_point() else value).cpu().contiguous()

        with allocator.whole_models():
            state = {name: exported(weight) for name, weight in self._originals.items()}
            self._model.save_pretrained(folder, state_dict=state)
        config = self._model.config  # transformers went by the type of the live embeddings
        for each in (config, *(getattr(config, name) for name in config.sub_configs)):
            if each is not None:
                each.dtype = self._stored
        config.save_pretrained(folder)

    def save_adapter(self, folder: Path) -> None:
        if self._adapted is not None:
            self._adapted.save_pretrained(folder, save_embedding_layers=False)
            (folder / "README.md").unlink(missing_ok=True)


def _embeddings(model: Any) -> dict[str, nn.Parameter]:
    """The input and output embeddings by module name, or the input alone where the two are tied."""
    layers = {layer.weight: layer for layer in (model.get_output_embeddings(), model.get_input_embeddings())}
    return {name: module.weight for name, module in model.named_modules() if module in layers.values()}
