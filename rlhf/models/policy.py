"""A causal language model: the log-probabilities of transcripts, and its export."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from rlhf.data import Renderer
from rlhf.data.examples import Transcript
from rlhf.errors import UserError
from rlhf.kernels.attention import send
from rlhf.kernels.logprobs import logits
from rlhf.models.backbone import Backbone
from rlhf.models.compute import Compute
from rlhf.models.head import Head
from rlhf.models.loading import load_config, load_model, load_text_side, make_room
from rlhf.models.lora import Lora
from rlhf.models.mode import Mode
from rlhf.models.preparation import prepare
from rlhf.models.probe import Probe
from rlhf.models.sources import loading
from rlhf.models.verification import EXACT, in_fp32, keep_passing, patch, reason, relative_error
from rlhf.models.weights import Weights

_HEAD_TOKENS = 4  # that the head is checked on; no sliding window is shorter


def acting_states(backbone: Backbone, transcripts: Sequence[Transcript]) -> Tensor:
    """[actions, hidden]: the state from which each token in a span is chosen. The next-token shift is here."""
    positions = [np.concatenate([np.arange(start, end) for start, end in each.spans]) - 1 for each in transcripts]
    return backbone.hidden([each.ids[: each.spans[-1][1] - 1] for each in transcripts], positions)


def targets_of(transcripts: Sequence[Transcript], device: torch.device) -> Tensor:
    """[actions]: the tokens in the spans."""
    spans = (each.ids[start:end] for each in transcripts for start, end in each.spans)
    return send(np.fromiter(chain.from_iterable(spans), np.int64), device)


def action_count(transcript: Transcript) -> int:
    return sum(end - start for start, end in transcript.spans)


class Policy:
    def __init__(
        self,
        model: Any,
        renderer: Renderer,
        compute: Compute,
        lora: Lora | None = None,
        token_rows: Sequence[int] = (),
        *,
        source: str = "",
        grown: bool = False,
    ) -> None:
        self.model, self.renderer, self.compute = model, renderer, compute
        with loading(model.name_or_path):
            probe = Probe.of(model, renderer.tokenizer, trains=lora is not None)
            _check_language_model(probe)
        self.weights = Weights(model, lora, token_rows, renderer.stop_ids, source=source, grown=grown)
        if lora and lora.continues:  # the engine has to give what peft's own layers give
            probe = Probe.of(model, renderer.tokenizer, trains=True)
        self.backbone = prepare(probe, compute)
        self.head = Head(model.get_output_embeddings(), self.backbone.config, self.backbone.mode)
        _prepare_head(self.head, self.backbone, compute)

    @classmethod
    def load(
        cls,
        name: str,
        compute: Compute | None = None,
        *,
        lora: Lora | None = None,
        lora_rank: int | None = None,
        train_fresh_tokens: bool = False,
        as_reference: bool = False,
        **text_options: Any,
    ) -> Self:
        """`lora` says what trains, and `lora_rank` is short for `Lora(rank)`. `text_options` are the renderer's.

        `as_reference` makes it compute exactly as one that trains all weights does, whose experts and scaled
        embeddings are in fp32.
        """
        compute, lora = compute or Compute(), lora if lora_rank is None else Lora(lora_rank)
        model, _ = load_model(AutoModelForCausalLM, name, compute, lora=Lora(0) if as_reference else lora)
        renderer, _ = load_text_side(name, compute, **text_options)
        if text_options.get("chat_template"):
            make_room(model, renderer.tokenizer)
        grown = model.config.get_text_config().vocab_size > load_config(name, compute).get_text_config().vocab_size
        return cls(
            model, renderer, compute, lora, renderer.fresh_ids if train_fresh_tokens else (), source=name, grown=grown
        )

    def read(
        self, transcripts: Sequence[Transcript], temperature: float = 1.0, *, entropies: bool = False
    ) -> tuple[Tensor, Tensor, Tensor]:
        """One micro-batch's log-probabilities and entropies, [actions], and states, [actions, hidden]."""
        states = acting_states(self.backbone, transcripts)
        targets = targets_of(transcripts, states.device)
        return *self.head.logprobs(states, targets, temperature, entropies=entropies), states

    def logprobs(self, transcripts: Sequence[Transcript], temperature: float = 1.0) -> list[Tensor]:
        """[actions] for each of any number of transcripts, without gradients."""
        return per_action(self.backbone, transcripts, lambda batch: self.read(batch, temperature)[0])

    def save(self, folder: Path, dtype: torch.dtype | None = None) -> None:
        """Writes a model that plain transformers loads, and that stops where this one does."""
        self.weights.save(folder, self.backbone.layers, self.backbone.mode.dtype, dtype=dtype)
        self.renderer.save(folder)


@torch.no_grad()
def per_action(
    backbone: Backbone, transcripts: Sequence[Transcript], measure: Callable[[list[Transcript]], Tensor]
) -> list[Tensor]:
    """Applies `measure`, which gives [actions], by micro-batch. Returns each transcript's part, on the CPU."""

    def split(batch: list[int]) -> Sequence[Tensor]:
        taken = [transcripts[index] for index in batch]
        return [part.clone() for part in measure(taken).cpu().split([action_count(each) for each in taken])]

    return backbone.map([each.ids for each in transcripts], split)


@torch.no_grad()
def _check_language_model(probe: Probe) -> None:
    """The model must not see ahead, and the tiled head has to give its own distribution."""
    model, name = probe.model, probe.model.name_or_path
    if not probe.is_causal:
        raise UserError(f"{name} is not a causal language model: its outputs depend on later tokens")
    tokens = torch.tensor([probe.sequences[0][:_HEAD_TOKENS]], device=model.device)
    layer, states = model.get_output_embeddings(), probe.states[: tokens.shape[1]]
    head = Head(layer, model.config.get_text_config(), Mode())
    with in_fp32(model):
        expected = model(tokens).logits[0].float().log_softmax(-1)
        ours = logits(states @ layer.weight.T, *head.scaling(1.0)) if states.shape[1] == head.width else None
    if ours is None or relative_error(ours.log_softmax(-1), expected) > EXACT:
        raise UserError(f"{name} is not supported: its logits are not a linear function of its last states")


def _prepare_head(head: Head, backbone: Backbone, compute: Compute) -> None:
    """On a GPU, compiles the log-probs and checks them against their plain form."""
    if not compute.on_gpu:
        return
    states = backbone.probe.states
    targets = send(np.concatenate(backbone.probe.sequences), states.device).roll(-1)

    @torch.enable_grad()
    def measure() -> tuple[Tensor, Tensor]:
        logprobs = head.logprobs(hidden := states.clone().requires_grad_(backbone.trains), targets, 1.0)[0]
        return logprobs.detach(), torch.autograd.grad(logprobs.sum(), hidden)[0] if backbone.trains else states

    def excess() -> float:
        return max(map(relative_error, measure(), plain)) / backbone.tolerance

    plain = measure()  # this also allocates the head's copy of its weight, which the budgets have to count
    compute.memory.measure()
    if backbone.mode.compiler.enabled:
        name = "Compilation of log-probs"
        head.compiler.on_failure = lambda error: backbone.report(name, reason(error))
        speedups = {name: lambda undo: patch(undo, head.compiler, "enabled", True)}
        keep_passing(speedups, excess, ExitStack(), backbone.report)
