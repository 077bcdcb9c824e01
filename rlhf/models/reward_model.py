"""A sequence classifier, decoder or encoder: token ids in, logits out."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from inspect import signature
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers import AutoModelForSequenceClassification

from rlhf.data import Renderer
from rlhf.data.examples import Ids
from rlhf.models.compute import Compute
from rlhf.models.conventions import (
    CALIBRATION_KEY,
    SCORING_KEY,
    is_cross_encoder,
    is_ours,
    predates_scoring,
    recorded_scoring,
)
from rlhf.models.loading import adapter_base, load_model, load_tokenizer, make_room
from rlhf.models.lora import Lora
from rlhf.models.policy import Policy
from rlhf.models.preparation import prepare
from rlhf.models.probe import Probe, padded
from rlhf.models.sources import loading
from rlhf.models.verification import EXACT, in_fp32
from rlhf.models.weights import Weights

_NEW_PAD = "<|pad|>"
_SCORED_TOKENS = 4  # in the check of the head; no sliding window is shorter


@dataclass(frozen=True)
class Calibration:
    """Maps a reward model's logit to a reward with mean 0 and deviation 1 on its training answers."""

    mean: float = 0.0
    deviation: float = 1.0

    def __call__(self, logits: Tensor) -> Tensor:
        return (logits - self.mean) / self.deviation


def _in_fp32(layer: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
    """In bf16, scores that are close would come out equal."""
    with torch.autocast(inputs.device.type, enabled=False):
        return layer(inputs.float())


def _pad_id(model: Any) -> int | None:
    return getattr(model.config.get_text_config(), "pad_token_id", None)


@torch.no_grad()
def _scores_last_state(probe: Probe) -> bool:
    """Whether the model's own forward pass comes down to its `score` layer on the last token's state."""
    model = probe.model
    if not (hasattr(model, "score") and probe.is_causal):
        return False
    ids, pad = probe.sequences[0][:_SCORED_TOKENS], _pad_id(model)
    last = next((at for at in reversed(range(len(ids))) if ids[at] != pad), 0)
    with in_fp32(model):
        own, shortcut = model(torch.tensor([ids], device=model.device)).logits[0], model.score(probe.states[: len(ids)])
    return own.shape == shortcut[last].shape and bool((own - shortcut[last]).norm() <= EXACT * shortcut.norm())


def _stock_inputs(model: Any, sequences: Sequence[Ids]) -> dict[str, Any]:
    """A decoder's own forward pass finds the last token by the pad id, and not by the mask."""
    inputs = padded(sequences, model.config.get_text_config(), model.device)
    inputs["input_ids"].masked_fill_(inputs["attention_mask"] == 0, max(_pad_id(model) or 0, 0))
    return inputs


@torch.no_grad()
def _ignores_padding(probe: Probe) -> bool:
    """Whether the model's own forward pass gives a text in a batch the score that it has alone."""
    model, long = probe.model, probe.sequences[0][: 2 * _SCORED_TOKENS]
    with in_fp32(model):
        alone = model(**_stock_inputs(model, [long[:_SCORED_TOKENS]])).logits
        if alone.dim() != 2:
            raise ValueError(f"it gives logits of the shape {list(alone.shape)}, and not one row for a text")
        if probe.is_causal and _pad_id(model) is None:
            return False
        together = model(**_stock_inputs(model, [long[:_SCORED_TOKENS], long])).logits
    return torch.allclose(together[:1], alone, rtol=EXACT, atol=EXACT / 100)


def _usable_positions(model: Any, context: int) -> int:
    """RoBERTa and its kin number their positions from after the pad id."""
    for name, module in model.named_modules():
        if name.endswith(".position_embeddings") and getattr(module, "padding_idx", None) is not None:
            return min(context, len(module.weight) - module.padding_idx - 1)
    return context


class RewardModel:
    """`is_decoder` says that it is a `score` layer on a causal model's last state. Any other runs its own forward."""

    def __init__(
        self, probe: Probe, renderer: Renderer, compute: Compute, lora: Lora | None, new: set[str], source: str = ""
    ) -> None:
        """`new` names the weights that start at random. They train, with the head, under LoRA too."""
        model, trains = probe.model, lora is not None
        self.model, self.renderer = model, renderer
        body = set(model.base_model.parameters())
        head = [weight for name, weight in model.named_parameters() if weight not in body or name in new]
        for weight in head:
            weight.data = weight.data.float()
        with loading(model.name_or_path):
            self.is_decoder = _scores_last_state(probe)
            self._batches = self.is_decoder or _ignores_padding(probe)
        if "score.weight" in new:
            model.score.weight.data.zero_()  # every pair starts undecided, however large the states are
        self.weights = Weights(model, lora, source=source)
        if lora and lora.continues:  # the engine has to give what peft's own layers give
            probe = replace(Probe.of(model, renderer.tokenizer, trains=True), context=probe.context)
        for weight in head:
            weight.requires_grad_(trains)
        self.backbone = prepare(probe, compute, may_share_prefixes=self.is_decoder)
        for layer in model.modules():
            if isinstance(layer, nn.Linear) and layer.weight not in body:
                layer.forward = partial(_in_fp32, layer.forward)  # type: ignore[method-assign]
        self.calibration = Calibration(**getattr(model.config, CALIBRATION_KEY, {}))
        # Transformers reads a decoder's score at the last token that is not the pad token. Others'
        # models were trained that way; ours are saved with a pad token that never ends a text.
        self._ignored_ending = None if trains or is_ours(model.config) else _pad_id(model)
        self._reads_token_types = (
            "token_type_ids" in renderer.tokenizer.model_input_names
            and "token_type_ids" in signature(model.forward).parameters
            and not probe.is_causal
            and (trains or not predates_scoring(model.config))
        )

    @classmethod
    def load(
        cls,
        name: str,
        compute: Compute | None = None,
        *,
        lora: Lora | None = None,
        lora_rank: int | None = None,
        **text_options: Any,
    ) -> Self:
        """With `lora`, or `lora_rank` for short, a backbone to train, which gets a one-number head if it has none.

        `text_options` are the renderer's. Unless they set a `format`, an encoder reads prompt and reply as a pair.
        """
        lora = lora if lora_rank is None else Lora(lora_rank)
        compute, trains = compute or Compute(), lora is not None
        model, new = load_model(AutoModelForSequenceClassification, name, compute, lora=lora, new_head=trains)
        config, tokenizer = model.config, load_tokenizer(name, compute)
        if predates_scoring(config) and len(tokenizer.pad_token or "") == 1:
            # The export named an ordinary token, such as "!". As a special one it would split words that it is in.
            tokenizer = load_tokenizer(name, compute, pad_token=None)
        scoring = None if new else recorded_scoring(name, config)
        # An adapter has no config of its own, so its tokenizer is all that records the pad token of its training.
        adapter = adapter_base(name)
        if (adapter and scoring) or (_pad_id(model) is None and (adapter or trains)):
            config.get_text_config().pad_token_id = tokenizer.pad_token_id
        with loading(name):
            probe = Probe.of(model, tokenizer, trains=trains)
        if text_options.get("chat_template") or text_options.get("format", "auto") != "auto":
            scoring = "text" if scoring == "pair" else scoring
        elif not scoring and not probe.is_causal and is_cross_encoder(config, tokenizer):
            scoring = "pair"
        text_options.setdefault("scoring", scoring or "text")
        renderer = Renderer(tokenizer, **text_options)
        if text_options.get("chat_template"):
            make_room(model, tokenizer)
        return cls(replace(probe, context=_usable_positions(model, probe.context)), renderer, compute, lora, new, name)

    def can_read(self, policy: Policy) -> bool:
        """Whether it gives one number at every token of the policy's own ids."""
        same_ids = self.renderer.tokenizer.get_vocab().items() >= policy.renderer.tokenizer.get_vocab().items()
        fits = self.backbone.context >= policy.backbone.context
        return self.is_decoder and self.model.config.num_labels == 1 and same_ids and fits

    def read(self, sequences: Sequence[Ids]) -> Tensor:
        """[sequences, labels] in fp32, for one micro-batch."""
        if self.is_decoder:
            return self.model.score(self.backbone.hidden(sequences, [[self._end(ids)] for ids in sequences]))
        batches = [sequences] if self._batches else [[ids] for ids in sequences]
        with self.backbone.running():
            return torch.cat([self.model(**self._inputs(batch)).logits.float() for batch in batches])

    def _inputs(self, sequences: Sequence[Ids]) -> dict[str, Any]:
        inputs = _stock_inputs(self.model, sequences)
        if self._reads_token_types:
            inputs["token_type_ids"] = self.backbone.padded([*map(self.renderer.token_types, sequences)])["input_ids"]
        return inputs

    def _end(self, ids: Ids) -> int:
        return next((at for at in reversed(range(len(ids))) if ids[at] != self._ignored_ending), 0)

    @torch.no_grad()
    def logits(self, sequences: Sequence[Ids]) -> Tensor:
        """[sequences, labels] on the CPU for any number of sequences, without gradients."""
        return torch.stack(
            self.backbone.map(sequences, lambda batch: self.read([sequences[i] for i in batch]).cpu().unbind())
        )

    def save(self, folder: Path, calibration: Calibration, endings: set[int], dtype: torch.dtype | None = None) -> None:
        """`endings` are last tokens of training texts, which must not be taken for padding."""
        tokenizer, config = self.renderer.tokenizer, self.model.config
        if self.is_decoder:
            if tokenizer.pad_token_id is None or tokenizer.pad_token_id in endings:
                ids_of = tokenizer.convert_tokens_to_ids
                spare = (token for token in tokenizer.all_special_tokens if ids_of(token) not in endings)
                tokenizer.add_special_tokens({"pad_token": next(spare, _NEW_PAD)})
            config.pad_token_id = config.get_text_config().pad_token_id = tokenizer.pad_token_id
        config.update({CALIBRATION_KEY: asdict(calibration), SCORING_KEY: self.renderer.scoring})
        rows = tokenizer.pad_token_id + 1 if self.is_decoder else 0
        self.weights.save(folder, self.backbone.layers, self.backbone.mode.dtype, rows, dtype)
        self.renderer.save(folder)
