"""The model that the KL penalty holds a policy to."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import Self

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from rlhf.data.examples import Transcript
from rlhf.distributed.sharding import local, local_like, master, refresh
from rlhf.models.compute import Compute
from rlhf.models.loading import load_model, make_room
from rlhf.models.policy import Policy, acting_states, per_action, targets_of


class Reference:
    """The model that a policy started as: the policy with its adapter off, or a frozen model of its own."""

    def __init__(self, policy: Policy, *, adapter_off: bool) -> None:
        self.policy = policy
        self._adapter_off = adapter_off
        self.active = policy.backbone.without_adapter if adapter_off else nullcontext

    @classmethod
    def of_start(cls, policy: Policy, name: str, compute: Compute) -> Self:
        """What `policy` was when it was loaded as `name`. Until it trains, the two give the very same numbers."""
        lora = policy.weights.lora
        if lora is None or (lora.rank and not lora.continues):
            return cls(policy, adapter_off=True)
        model, _ = load_model(AutoModelForCausalLM, name, compute, lora=lora)
        if policy.weights.grown:
            make_room(model, policy.renderer.tokenizer)
        # Merged, a continued adapter would round otherwise than the policy's does.
        start = Policy(model, policy.renderer, compute, lora if lora.continues else None, source=name)
        start.backbone.mode.folded &= policy.backbone.mode.folded
        model.requires_grad_(False)
        return cls(start, adapter_off=False)

    @torch.no_grad()
    def pull(self, policy: Policy, factor: float) -> None:
        """Moves `policy` straight toward this model, to `factor` times its distance in weights."""
        if self._adapter_off:
            for layer in policy.backbone.layers:
                for up in layer.factors[1:]:
                    local(master(up)).mul_(factor)
        else:
            for trained, start in self._starts(policy):
                local(trained).lerp_(local_like(start, trained).float(), 1 - factor)
        refresh(policy.weights.trainable.values())

    def _starts(self, policy: Policy) -> Iterator[tuple[Tensor, Tensor]]:
        """Each trainable weight of `policy`, with its value in this model."""
        if policy.weights.lora and policy.weights.lora.continues:
            starts = dict(self.policy.model.named_parameters())
            # The rows of new tokens have no start of their own.
            yield from ((each, starts[name]) for name, each in policy.weights.trainable.items() if name in starts)
            return
        trained = dict(zip(self.policy.model.parameters(), map(master, policy.model.parameters()), strict=True))
        for projection in dict.fromkeys(self.policy.backbone.projections.values()):
            yield from ((trained.pop(each), value) for each, value in projection.values().items() if each in trained)
        yield from ((each, start) for start, each in trained.items())

    def logprobs(self, transcripts: Sequence[Transcript], temperature: float = 1.0) -> list[Tensor]:
        with self.active():
            return self.policy.logprobs(self._readable(transcripts), temperature)

    def is_same_as(self, policy: Policy) -> bool:
        return policy is self.policy and not self._adapter_off

    def contrast(self, policy: Policy, transcripts: Sequence[Transcript], temperature: float) -> list[Tensor]:
        """[actions, 2] for each transcript: the exact KL(policy ‖ reference), and the reference's log-probability."""

        def measure(batch: list[Transcript]) -> Tensor:
            states = acting_states(policy.backbone, batch)
            batch = self._readable(batch)
            with self.active():
                reference_states = acting_states(self.policy.backbone, batch)
            targets = targets_of(batch, states.device)
            return policy.head.contrast(states, self.policy.head, reference_states, targets, temperature)

        return per_action(policy.backbone, transcripts, measure)

    def _readable(self, transcripts: Sequence[Transcript]) -> list[Transcript]:
        """A policy whose vocabulary is padded further can sample a row that this model lacks. The last stands in."""
        last = self.policy.head.vocabulary - 1
        return [
            each if max(each.ids) <= last else Transcript(tuple(min(token, last) for token in each.ids), each.spans)
            for each in transcripts
        ]
