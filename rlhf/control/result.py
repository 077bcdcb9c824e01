"""What every learner gives back."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

Policy = Callable[[np.ndarray], np.ndarray]
"""Maps observations [batch, ...] to actions [batch]."""

Stop = Callable[[Policy, int], bool]
"""Called between updates with the greedy policy and the steps so far. True ends training."""


class CurvePoint(NamedTuple):
    """A training episode: the environment steps taken by its end, and its undiscounted return."""

    steps: int
    episode_return: float


@dataclass(frozen=True)
class Result:
    scores: Callable[[np.ndarray], np.ndarray]  # observations to Q-values or logits [batch, actions]
    curve: tuple[CurvePoint, ...]  # exploration included, so it lies below the greedy policy's return
    steps: int  # environment steps taken

    def policy(self, observations: np.ndarray) -> np.ndarray:
        """The greedy actions [batch] for `observations` [batch, ...]."""
        return greedy(self.scores)(observations)


def greedy(scores: Callable[[np.ndarray], np.ndarray]) -> Policy:
    return lambda observations: scores(observations).argmax(-1)
