"""Critics estimate, at each decision of a transcript, the reward still to come."""

from collections.abc import Sequence
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rlhf.data.examples import Transcript
from rlhf.errors import UserError
from rlhf.models.policy import acting_states
from rlhf.models.reward_model import RewardModel

_WIDTH = 256


class Critic(Protocol):
    @property
    def trainable(self) -> dict[str, nn.Parameter]: ...

    def __call__(self, transcripts: Sequence[Transcript], policy_states: Tensor) -> Tensor:
        """[actions] for one micro-batch, given the policy's states there, [actions, hidden]."""


class SharedCritic:
    """A small network on the policy's states, which costs no forward pass of its own.

    It sends no gradient into the backbone: the policy moves for reward alone, and spends no KL on values.
    """

    def __init__(self, hidden_size: int, device: torch.device) -> None:
        last = nn.Linear(_WIDTH, 1)
        nn.init.zeros_(last.weight)
        nn.init.zeros_(last.bias)
        self._network = nn.Sequential(nn.Linear(hidden_size, _WIDTH), nn.GELU(), last).to(device)

    @property
    def trainable(self) -> dict[str, nn.Parameter]:
        return dict(self._network.named_parameters())

    def __call__(self, transcripts: Sequence[Transcript], policy_states: Tensor) -> Tensor:
        # A few features of a language model's state are hundreds of times larger than the rest.
        features = policy_states.detach().float().asinh()
        return self._network(F.layer_norm(features, features.shape[-1:]))[:, 0]


class SeparateCritic:
    """A decoder with a score head, read at every token. It must have the policy's vocabulary."""

    def __init__(self, reward_model: RewardModel) -> None:
        if not reward_model.is_decoder:
            raise UserError(f"{reward_model.backbone.name} gives no score at each token, so set critic to shared")
        self._scorer = reward_model

    @property
    def trainable(self) -> dict[str, nn.Parameter]:
        return self._scorer.weights.trainable

    def __call__(self, transcripts: Sequence[Transcript], policy_states: Tensor) -> Tensor:
        states = acting_states(self._scorer.backbone, transcripts)
        return self._scorer.calibration(self._scorer.model.score(states)[:, 0])
