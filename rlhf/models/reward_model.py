"""A sequence classifier, decoder or encoder: token ids in, logits out."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn
from transformers import AutoModelForSequenceClassification

from rlhf.data import Codec
from rlhf.data.examples import Ids
from rlhf.errors import UserError
from rlhf.models.compute import Compute
from rlhf.models.loading import load_model, load_tokenizer
from rlhf.models.policy import Policy
from rlhf.models.preparation import prepare
from rlhf.models.probe import Probe
from rlhf.models.verification import EXACT, in_fp32
from rlhf.models.weights import Weights

_CONFIG_KEY = "rlhf_calibration"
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


@torch.no_grad()
def _scores_last_state(probe: Probe) -> bool:
    """Whether the model's own forward pass comes down to its `score` layer on the last token's state."""
    model = probe.model
    if not (hasattr(model, "score") and probe.is_causal):
        return False
    ids, pad = probe.sequences[0][:_SCORED_TOKENS], model.config.get_text_config().pad_token_id
    last = next((at for at in reversed(range(len(ids))) if ids[at] != pad), 0)
    with in_fp32(model):
        own, shortcut = model(torch.tensor([ids], device=model.device)).logits[0], model.score(probe.states[: len(ids)])
    return own.shape == shortcut[last].shape and bool((own - shortcut[last]).norm() <= EXACT * shortcut.norm())


class RewardModel:
    def __init__(self, model: Any, codec: Codec, compute: Compute, lora_rank: int | None, new: set[str]) -> None:
        """`new` names the weights that start at random. They train, with the head, under LoRA too."""
        self.model, self.codec = model, codec
        body = set(model.base_model.parameters())
        head = [weight for name, weight in model.named_parameters() if weight not in body or name in new]
        for weight in head:
            weight.data = weight.data.float()
        probe = Probe.of(model, codec.tokenizer, trains=lora_rank is not None)
        self.is_decoder = _scores_last_state(probe)
        if "score.weight" in new:
            model.score.weight.data.zero_()  # every pair starts undecided, however large the states are
        self.weights = Weights(model, lora_rank)
        for weight in head:
            weight.requires_grad_(lora_rank is not None)
        self.backbone = prepare(probe, compute, may_share_prefixes=self.is_decoder)
        for layer in model.modules():
            if isinstance(layer, nn.Linear) and layer.weight not in body:
                layer.forward = partial(_in_fp32, layer.forward)  # type: ignore[method-assign]
        stored = getattr(model.config, _CONFIG_KEY, None)
        self.calibration = Calibration(**stored or {})
        # Transformers reads a decoder's score at the last token that is not the pad token. Others'
        # models were trained that way; ours are saved with a pad token that never ends a text.
        self._ignored_ending = (
            model.config.pad_token_id if self.is_decoder and not stored and lora_rank is None else None
        )

    @classmethod
    def load(
        cls,
        name: str,
        compute: Compute | None = None,
        *,
        lora_rank: int | None = None,
        format: Literal["auto", "chat", "raw"] = "auto",
    ) -> Self:
        """With a `lora_rank`, a backbone to train, which gets a one-number head if it has none."""
        compute = compute or Compute()
        trains = lora_rank is not None
        overrides = {"num_labels": 1, "ignore_mismatched_sizes": True} if trains else {}
        model, missing = load_model(AutoModelForSequenceClassification, name, compute, lora_rank=lora_rank, **overrides)
        if model.config.is_encoder_decoder:
            raise UserError(f"{name} is an encoder-decoder model; a reward model must be a decoder or an encoder")
        if missing and not trains:
            raise UserError(
                f"{name} is not a reward model or classifier: it lacks the weight {min(missing)}. "
                "Train one with `rlhf reward`."
            )
        return cls(model, Codec(load_tokenizer(name, compute), format=format), compute, lora_rank, missing)

    def can_read(self, policy: Policy) -> bool:
        """Whether it gives one number at every token of the policy's own ids."""
        same_ids = self.codec.tokenizer.get_vocab() == policy.codec.tokenizer.get_vocab()
        fits = self.backbone.context >= policy.backbone.context
        return self.is_decoder and self.model.config.num_labels == 1 and same_ids and fits

    def read(self, sequences: Sequence[Ids]) -> Tensor:
        """[sequences, labels] in fp32, for one micro-batch."""
        if self.is_decoder:
            return self.model.score(self.backbone.hidden(sequences, [[self._end(ids)] for ids in sequences]))
        with self.backbone.running():
            return self.model(**self.backbone.padded(sequences)).logits

    def _end(self, ids: Ids) -> int:
        return next((at for at in reversed(range(len(ids))) if ids[at] != self._ignored_ending), 0)

    @torch.no_grad()
    def logits(self, sequences: Sequence[Ids]) -> Tensor:
        """[sequences, labels] on the CPU for any number of sequences, without gradients."""
        return torch.stack(
            self.backbone.map(sequences, lambda batch: self.read([sequences[i] for i in batch]).cpu().unbind())
        )

    def save(self, folder: Path, calibration: Calibration, endings: set[int]) -> None:
        """`endings` are last tokens of training texts, which must not be taken for padding."""
        tokenizer = self.codec.tokenizer
        if self.is_decoder and (tokenizer.pad_token_id is None or tokenizer.pad_token_id in endings):
            spare = [token for token in (*tokenizer.all_special_ids, *range(len(tokenizer))) if token not in endings]
            tokenizer.pad_token = tokenizer.convert_ids_to_tokens(spare[0])
        self.model.config.pad_token_id = tokenizer.pad_token_id
        setattr(self.model.config, _CONFIG_KEY, asdict(calibration))
        self.weights.save(folder, self.backbone.layers, self.backbone.mode.dtype)
        self.codec.save(folder)
