"""The files of an exported model, apart from its tokenizer's."""

from collections.abc import Collection
from contextlib import ExitStack
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from rlhf.models.sources import find_file
from rlhf.models.verification import patch

_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")


class Export:
    """Writes a model so that transformers opens it as it opens the original, but stopping at `stop_ids`."""

    def __init__(self, model: Any, stop_ids: Collection[int]) -> None:
        self._model, self._stop_ids = model, stop_ids
        multimodal = model.name_or_path and model.config is not model.config.get_text_config()
        # Read now, since the original may be gone when training ends. Loading a processor would need its libraries.
        found = {name: find_file(model.name_or_path, name) for name in _PROCESSOR_FILES if multimodal}
        self._processor = {name: path.read_bytes() for name, path in found.items() if path}

    def write(self, folder: Path, state: dict[str, Tensor], dtype: torch.dtype, vocabulary: int) -> None:
        """`vocabulary` is the number of rows in the embeddings of `state`, if those are more than the model's."""
        with ExitStack() as undo:
            # Transformers loads sampling defaults that contradict each other, but will not save them.
            patch(undo, self._model, "generation_config", GenerationConfig())
            self._model.save_pretrained(folder, state_dict=state)
        config = deepcopy(self._model.config)
        for each in (config, *(getattr(config, name) for name in config.sub_configs)):
            if each is not None:
                each.dtype = dtype  # transformers went by the type of the live embeddings
        if vocabulary and vocabulary > config.get_text_config().vocab_size:
            config.get_text_config().vocab_size = vocabulary
        config.save_pretrained(folder)
        self.write_companions(folder)

    def write_companions(self, folder: Path) -> None:
        """The generation config and the processor, which an adapter has too."""
        for name, contents in self._processor.items():
            (folder / name).write_bytes(contents)
        if self._model.can_generate():
            generation = deepcopy(self._model.generation_config)
            generation.eos_token_id = sorted(self._stop_ids) or None
            if generation.pad_token_id is None:
                generation.pad_token_id = min(self._stop_ids, default=None)
            generation.to_json_file(folder / "generation_config.json", keys_to_pop=["compile_config"])
