"""The small network behind Q-functions, policies and critics."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from rlhf.control.environments import size_of
from rlhf.errors import UserError


class MLP(nn.Module):
    """Maps observations [batch, ...] to [batch, outputs]. Discrete observations are one-hot encoded."""

    def __init__(
        self,
        space: gym.Space,
        hidden: Sequence[int],
        outputs: int,
        activation: Callable[[Tensor], Tensor],
        generator: torch.Generator,
    ) -> None:
        super().__init__()
        if not isinstance(space, gym.spaces.Box | gym.spaces.Discrete):
            raise UserError(f"A network needs Box or Discrete observations, not {space}.")
        self.activation = activation
        self.one_hot = isinstance(space, gym.spaces.Discrete)
        self.inputs = size_of(space, "observations") if self.one_hot else math.prod(space.shape or ())
        # Built without values, so that torch's global generator is neither used nor moved.
        self.layers = [nn.utils.skip_init(nn.Linear, *shape) for shape in pairwise([self.inputs, *hidden, outputs])]
        # A plain list, because slicing a ModuleList costs more than these layers do.
        for index, layer in enumerate(self.layers):
            self.add_module(f"layer{index}", layer)
            # Outputs near zero make the first policy uniform and the first values unbiased.
            gain = 0.01 if layer is self.layers[-1] else math.sqrt(2)
            nn.init.orthogonal_(layer.weight, gain, generator)
            nn.init.zeros_(layer.bias)

    def forward(self, observations: Tensor) -> Tensor:
        if self.one_hot:
            observations = functional.one_hot(observations.long(), self.inputs)
        features = observations.reshape(-1, self.inputs).float()
        for layer in self.layers[:-1]:
            features = self.activation(layer(features))
        return self.layers[-1](features)

    @torch.no_grad()
    def scores(self, observations: np.ndarray) -> np.ndarray:
        """`forward` for NumPy arrays, without gradients."""
        return self(torch.as_tensor(observations)).numpy()
