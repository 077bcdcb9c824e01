"""Which of a model's weights train, and the plain transformers model that they add up to."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from peft import get_peft_model
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from rlhf.distributed.sharding import master
from rlhf.errors import UserError
from rlhf.kernels.rounding import rounded
from rlhf.models import adapters
from rlhf.models.export import Export
from rlhf.models.keys import OTHER_MODALITY, listed
from rlhf.models.linear import Linear
from rlhf.models.lora import Lora, text_layers
from rlhf.models.sources import adapter_config
from rlhf.runtime import allocator

_TOKEN_ROWS = "token_adapter.trainable_tokens_delta"


class Weights:
    """Without `lora`, nothing trains. Under LoRA, `token_rows` of the embeddings train too.

    `source` is the name that the model was loaded by, and `grown` says that its embeddings have more rows than its
    base's files. A language model is exported to stop at `stop_ids`.
    """

    def __init__(
        self,
        model: Any,
        lora: Lora | None,
        token_rows: Sequence[int] = (),
        stop_ids: Collection[int] = (),
        *,
        source: str = "",
        grown: bool = False,
    ) -> None:
        self.lora, self.grown = lora, grown
        self._model, self._export = model, Export(model, stop_ids)
        self._originals = model.state_dict(keep_vars=True)  # under the names that they have without peft
        self._stored = model.config.dtype or torch.float32
        self._embeddings: dict[str, nn.Parameter] = {}
        self._adapted = self._attach(lora, token_rows, source) if lora and lora.rank else None
        # An adapter's files would hold neither an adapter that was merged below it, nor a reward model's calibration.
        stacked = lora and not lora.continues and source and adapter_config(source)
        self.exports_adapter = bool(self._adapted and model.can_generate() and not stacked)
        if lora and not lora.rank:
            model.requires_grad_(True)

    def _attach(self, lora: Lora, token_rows: Sequence[int], source: str) -> Any:
        model = self._model
        config, factors = adapters.read_factors(model, source) if lora.continues else (lora.config(model), {})
        layers, embeddings = text_layers(model), _embeddings(model)
        for layer in (key.partition(".lora_")[0] for key in factors if ".lora_" in key):
            if layer not in layers and not OTHER_MODALITY.search(layer):
                raise adapters.not_continued(source, f"it adapts {layer}, which is no linear layer of the model's body")
        if token_rows and not config.trainable_token_indices:
            config.trainable_token_indices = {name: list(token_rows) for name in embeddings}
            rows = {f"{name}.{_TOKEN_ROWS}": weight[list(token_rows)].float() for name, weight in embeddings.items()}
            factors |= rows
        if config.trainable_token_indices:
            self._embeddings = embeddings
            for weight in embeddings.values():  # peft writes the trained rows into a copy of this type
                weight.data = weight.data.float()
        config.fan_in_fan_out = any(isinstance(module, Conv1D) for module in model.modules())
        config.task_type = "CAUSAL_LM" if model.can_generate() else None
        try:
            adapted = get_peft_model(model, config).eval()
        except ValueError as error:
            raise UserError(f"LoRA does not suit this model, so set lora_rank to 0: {error}") from error
        if lora.continues:
            adapters.load_into(adapted, source, factors)
            for name, weight in self.trainable.items():
                weight.requires_grad_(not OTHER_MODALITY.search(name))
        return adapted

    @property
    def trainable(self) -> dict[str, nn.Parameter]:
        """What the optimizer changes. Sharded ones reach the model by `sharding.refresh`."""
        return {name: master(weight) for name, weight in self._model.named_parameters() if weight.requires_grad}

    @torch.no_grad()
    def save(
        self,
        folder: Path,
        layers: Sequence[Linear],
        compute_type: torch.dtype,
        vocabulary: int = 0,
        dtype: torch.dtype | None = None,
    ) -> None:
        """Writes the merged model in `dtype` or that of its checkpoint, and leaves the live one untouched.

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
        self._write(folder, values, dtype or self._stored, vocabulary)

    @torch.no_grad()
    def save_adapter(self, folder: Path, dtype: torch.dtype | None = None) -> None:
        """Writes nothing unless `exports_adapter`, which says that base and adapter together are the whole model.

        Transformers cannot grow a base's embeddings as it loads an adapter, so a grown base is written with it.
        """
        if not (self._adapted and self.exports_adapter):
            return
        if self.grown:
            self._write(folder, {}, dtype or self._stored)
        state = self._adapted.state_dict(keep_vars=True)
        trained = {name: rounded(each.data, dtype or each.dtype) for name, each in state.items() if each.requires_grad}
        self._adapted.save_pretrained(folder, state_dict=state | trained, save_embedding_layers=False)
        self._export.write_companions(folder)
        (folder / "README.md").unlink(missing_ok=True)

    def _write(
        self, folder: Path, values: Mapping[Tensor, Callable[[], Tensor]], dtype: torch.dtype, vocabulary: int = 0
    ) -> None:
        """`values` compute the weights that are not written as they are."""

        @cache  # tied weights have to stay one tensor
        def exported(weight: Tensor) -> Tensor:
            if weight.dim() < 2 and not weight.requires_grad:  # a checkpoint may keep a few of these in fp32
                fits = weight.is_floating_point() and torch.equal(weight.to(self._stored).to(weight.dtype), weight)
                return weight.detach().to("cpu", dtype if fits else weight.dtype)
            value = values[weight]() if weight in values else weight
            return (rounded(value.detach(), dtype) if value.is_floating_point() else value).cpu().contiguous()

        with allocator.whole_models():
            state = {name: exported(weight) for name, weight in self._originals.items()}
            if dtype == torch.float16 and (large := [name for name, each in state.items() if each.isinf().any()]):
                raise UserError(f"fp16 is too narrow for {listed(large)}, so export in bf16 or fp32")
            self._export.write(folder, state, dtype, vocabulary)


def _embeddings(model: Any) -> dict[str, nn.Parameter]:
    """The input and output embeddings by module name, or the input alone where the two are tied."""
    layers = {each.weight: each for each in (model.get_output_embeddings(), model.get_input_embeddings()) if each}
    return {name: module.weight for name, module in model.named_modules() if module in layers.values()}
