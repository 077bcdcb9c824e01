"""Which of a model's weights train, and the plain transformers model that they add up to."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from torch import nn
from transformers.pytorch_utils import Conv1D

from rlhf.errors import UserError
from rlhf.models.linear import LINEAR_TYPES, Linear
from rlhf.runtime import allocator


class Weights:
    """`lora_rank` 0 trains everything, and None nothing. Under LoRA, `token_rows` of the embeddings train too."""

    def __init__(self, model: Any, lora_rank: int | None, token_rows: Sequence[int] = ()) -> None:
        self._model, self._adapted = model, None
        self._originals = model.state_dict(keep_vars=True)  # under the names that they have without peft
        self._embeddings = _embeddings(model) if token_rows and lora_rank else {}
        if lora_rank == 0:
            model.requires_grad_(True)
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
    def save(self, folder: Path, layers: Sequence[Linear]) -> None:
        """Writes the merged model in fp32, which keeps small updates, and leaves the live one untouched."""
        assert self.trainable, "a model loaded for use only has given up its own weights"
        allocator.for_whole_models()
        merged = {weight: self._model.get_submodule(name).weight for name, weight in self._embeddings.items()}
        for layer in layers:
            if layer.factors:
                merged[layer.weight] = layer.oriented(layer.merged().cpu()).contiguous()
        small = (weight for weight in self._originals.values() if weight.dtype == torch.bfloat16)
        merged |= {weight: weight.cpu().float() for weight in small if weight not in merged}
        state = {name: merged.get(weight, weight).detach() for name, weight in self._originals.items()}
        self._model.save_pretrained(folder, state_dict=state)
        self._model.config.dtype = torch.float32  # transformers went by the live embeddings, which may be bf16
        self._model.config.save_pretrained(folder)
        allocator.for_running()

    def save_adapter(self, folder: Path) -> None:
        if self._adapted is not None:
            self._adapted.save_pretrained(folder, save_embedding_layers=False)
            (folder / "README.md").unlink(missing_ok=True)


def _embeddings(model: Any) -> dict[str, nn.Parameter]:
    """The input and output embeddings by module name, or the input alone where the two are tied."""
    layers = {layer.weight: layer for layer in (model.get_output_embeddings(), model.get_input_embeddings())}
    return {name: module.weight for name, module in model.named_modules() if module in layers.values()}
