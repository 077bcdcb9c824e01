"""A causal language model: samples replies, and gives the log-probabilities of transcripts."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, Literal, Self

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, GenerationConfig

from rlhf.data import Codec
from rlhf.data.examples import Transcript
from rlhf.errors import UserError
from rlhf.models.backbone import Backbone
from rlhf.models.head import Head
from rlhf.models.loading import Compute, load_model, load_text_side, make_room
from rlhf.models.probe import relative_error
from rlhf.models.projection import Mode
from rlhf.models.weights import Weights


def acting_states(backbone: Backbone, transcripts: Sequence[Transcript]) -> Tensor:
    """[actions, hidden]: the state from which each token in a span is chosen. The next-token shift is here."""
    positions = [[at - 1 for start, end in each.spans for at in range(start, end)] for each in transcripts]
    return backbone.hidden([each.ids[: each.spans[-1][1] - 1] for each in transcripts], positions)


def _targets(transcripts: Sequence[Transcript], states: Tensor) -> Tensor:
    tokens = [token for each in transcripts for start, end in each.spans for token in each.ids[start:end]]
    return torch.tensor(tokens, device=states.device)


def action_count(transcript: Transcript) -> int:
    return sum(end - start for start, end in transcript.spans)


class Policy:
    def __init__(
        self,
        model: Any,
        codec: Codec,
        compute: Compute,
        lora_rank: int | None = None,
        token_rows: Sequence[int] = (),
    ) -> None:
        self.model, self.codec, self.compute = model, codec, compute
        self.weights = Weights(model, lora_rank, token_rows)
        self.backbone = Backbone(model, codec.tokenizer, compute)
        self.head = Head(model.get_output_embeddings(), self.backbone.config, self.backbone.mode)

    @classmethod
    def load(
        cls,
        name: str,
        compute: Compute | None = None,
        *,
        lora_rank: int | None = None,
        format: Literal["auto", "chat", "raw"] = "auto",
        chat_template: str | None = None,
        train_fresh_tokens: bool = False,
    ) -> Self:
        """`lora_rank` 0 trains all weights, and None loads the model for use only."""
        compute = compute or Compute()
        model, missing = load_model(AutoModelForCausalLM, name, compute)
        if missing:
            raise UserError(f"{name} is not a causal language model: it lacks the weight {min(missing)}")
        codec, _ = load_text_side(name, compute, format=format, chat_template=chat_template)
        if chat_template:
            make_room(model, codec.tokenizer)
        _check_head(model, name)
        return cls(model, codec, compute, lora_rank, codec.fresh_ids if train_fresh_tokens else ())

    def read(
        self, transcripts: Sequence[Transcript], temperature: float = 1.0, *, entropies: bool = False
    ) -> tuple[Tensor, Tensor, Tensor]:
        """One micro-batch's log-probabilities and entropies, [actions], and states, [actions, hidden]."""
        states = acting_states(self.backbone, transcripts)
        return *self.head.logprobs(states, _targets(transcripts, states), temperature, entropies=entropies), states

    def logprobs(self, transcripts: Sequence[Transcript], temperature: float = 1.0) -> list[Tensor]:
        """[actions] for each of any number of transcripts, without gradients."""
        return per_action(self.backbone, transcripts, lambda batch: self.read(batch, temperature)[0])

    def save(self, folder: Path) -> None:
        """Writes a model that plain transformers loads, and that stops where this one does."""
        try:
            (generation := self.model.generation_config).validate(strict=True)
        except ValueError:  # transformers loads sampling defaults that contradict each other, but will not save them
            generation = self.model.generation_config = GenerationConfig(bos_token_id=generation.bos_token_id)
        generation.eos_token_id = sorted(self.codec.stop_ids) or None
        if generation.pad_token_id is None and self.codec.stop_ids:
            generation.pad_token_id = min(self.codec.stop_ids)
        self.weights.save(folder, self.backbone.layers)
        self.codec.save(folder)


@torch.no_grad()
def per_action(
    backbone: Backbone, transcripts: Sequence[Transcript], measure: Callable[[list[Transcript]], Tensor]
) -> list[Tensor]:
    """Applies `measure`, which gives [actions], by micro-batch. Returns each transcript's part, on the CPU."""

    def split(batch: list[int]) -> Sequence[Tensor]:
        taken = [transcripts[index] for index in batch]
        return [part.clone() for part in measure(taken).cpu().split([action_count(each) for each in taken])]

    return backbone.map([each.ids for each in transcripts], split)


class Reference:
    """The model that a policy started as: the policy with its adapter off, or a frozen model of its own."""

    def __init__(self, policy: Policy, *, adapter_off: bool) -> None:
        self.policy = policy
        self._adapter_off = adapter_off
        self.active = policy.backbone.without_adapter if adapter_off else nullcontext

    @torch.no_grad()
    def pull(self, policy: Policy, factor: float) -> None:
        """Moves `policy` straight toward this model, to `factor` times its distance in weights."""
        if self._adapter_off:
            for layer in policy.backbone.layers:
                for up in layer.factors[1:]:
                    up *= factor
        else:
            values = {key: value for each in self.policy.backbone.projections for key, value in each.values().items()}
            for weight, start in zip(policy.model.parameters(), self.policy.model.parameters(), strict=True):
                weight.lerp_(values.get(start, start).float(), 1 - factor)

    def logprobs(self, transcripts: Sequence[Transcript], temperature: float = 1.0) -> list[Tensor]:
        with self.active():
            return self.policy.logprobs(transcripts, temperature)

    def is_same_as(self, policy: Policy) -> bool:
        return policy is self.policy and not self._adapter_off

    def contrast(self, policy: Policy, transcripts: Sequence[Transcript], temperature: float) -> list[Tensor]:
        """[actions, 2] for each transcript: the exact KL(policy ‖ reference), and the reference's log-probability."""

        def measure(batch: list[Transcript]) -> Tensor:
            states = acting_states(policy.backbone, batch)
            with self.active():
                reference_states = acting_states(self.policy.backbone, batch)
            return policy.head.contrast(
                states, self.policy.head, reference_states, _targets(batch, states), temperature
            )

        return per_action(policy.backbone, transcripts, measure)


@torch.no_grad()
def _check_head(model: Any, name: str) -> None:
    """The tiled head has to give the model's own distribution, and the model must not see ahead."""
    tokens = torch.arange(6, device=model.device)[None] % len(model.get_input_embeddings().weight)
    expected = model(torch.cat([tokens, tokens.clamp(max=2)])).logits.float().log_softmax(-1)
    head = Head(model.get_output_embeddings(), model.config.get_text_config(), Mode())
    states = getattr(model.base_model(tokens), "last_hidden_state", None)
    if states is None or relative_error(head.logits(states[0], 1.0).log_softmax(-1), expected[0]) > 1e-3:
        raise UserError(f"{name} is not supported: its logits are not a linear function of its last states")
    if relative_error(expected[1, :3], expected[0, :3]) > 1e-3:
        raise UserError(f"{name} is not a causal language model: its outputs depend on later tokens")
