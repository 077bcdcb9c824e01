"""Which of a model's weights train, and the plain transformers model that they add up to."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from rlhf.errors import UserError
from rlhf.kernels.rounding import rounded
from rlhf.models.export import Export
from rlhf.models.linear import LINEAR_TYPES, Linear
from rlhf.runtime import allocator


class Weights:
    """`lora_rank` 0 trains everything, and None nothing. Under LoRA, `token_rows` of the embeddings train too.

    A language model is exported to stop at `stop_ids`. `grown` says that its embeddings have more rows than its files.
    """

    def __init__(
        self,
        model: Any,
        lora_rank: int | None,
        token_rows: Sequence[int] = (),
        stop_ids: Collection[int] = (),
        *,
        grown: bool = False,
    ) -> None:
        self._model, self._adapted, self._grown = model, None, grown
        self._export = Export(model, stop_ids)
        self._originals = model.state_dict(keep_vars=True)  # under the names that they have without peft
        self._embeddings = _embeddings(model) if token_rows and lora_rank else {}
        self._stored = model.config.dtype or torch.float32
        for weight in self._embeddings.values():  # peft writes the trained rows into a copy of this type
            weight.data = weight.data.float()
        if lora_rank == 0:
            model.float().requires_grad_(True)
        elif lora_rank:
            multimodal = model.config is not model.config.get_text_config()
            body = set((model.get_decoder() if multimodal else model.base_model).modules())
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
    def save(self, folder: Path, layers: Sequence[Linear], compute_type: torch.dtype, vocabulary: int = 0) -> None:
        """Writes the merged model in the type of its checkpoint, and leaves the live one untouched.

        Weights are rounded with training's dither. After training in bf16, linear layers get the very values that it
        multiplied by.
        The input embeddings get at least `vocabulary` rows.
        """
        assert self.trainable, "a model loaded for use only has given up its own weights"
        values: dict[Tensor, Callable[[], Tensor]]
        values = {layer.weight: partial(layer.value, compute_type, adapter=True) for layer in layers}
        for name, weight in self._embeddings.items():
            values[weight] = partial(getattr, self._model.get_submodule(name), "weight")
        if vocabulary and (lacking := vocabulary - len(table := self._model.get_input_embeddings().weight)) > 0:
            values[table] = partial(F.pad, table, (0, 0, 0, lacking))
        self._write(folder, values, vocabulary)

    @torch.no_grad()
    def save_adapter(self, folder: Path) -> None:
        """Transformers cannot grow a base's embeddings as it loads an adapter, so a grown base is written with it."""
        if self._adapted is None:
            return
        if self._grown:
            self._write(folder, {})
        self._adapted.save_pretrained(folder, save_embedding_layers=False)
        self._export.write_companions(folder)
        (folder / "README.md").unlink(missing_ok=True)

    def _write(self, folder: Path, values: Mapping[Tensor, Callable[[], Tensor]], vocabulary: int = 0) -> None:
        """`values` compute the weights that are not written as they are."""

        @cache  # tied weights have to stay one tensor
        def exported(weight: Tensor) -> Tensor:
            if weight.dim() < 2 and not weight.requires_grad:  # a checkpoint may keep a few of these in fp32
                fits = weight.is_floating_point() and torch.equal(weight.to(self._stored).to(weight.dtype), weight)
                return weight.detach().to("cpu", self._stored if fits else weight.dtype)
            value = values[weight]() if weight in values else weight
            return (rounded(value.detach(), self._stored) if value.is_floating_point() else value).cpu().contiguous()

        with allocator.whole_models():
            state = {name: exported(weight) for name, weight in self._originals.items()}
            self._export.write(folder, state, self._stored, vocabulary)


def _embeddings(model: Any) -> dict[str, nn.Parameter]:
    """The input and output embeddings by module name, or the input alone where the two are tied."""
    layers = {layer.weight: layer for layer in (model.get_output_embeddings(), model.get_input_embeddings())}
    return {name: module.weight for name, module in model.named_modules() if module in layers.values()}
