"""Experience replay."""

from collections import deque
from dataclasses import dataclass

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class Transitions:
    """The target of each row is `rewards + discounts · value(next_observations)`."""

    observations: Tensor  # [batch, ...]
    actions: Tensor  # [batch]
    rewards: Tensor  # [batch], the discounted sum over the steps in between
    discounts: Tensor  # [batch], zero after termination and only then, so a time limit bootstraps
    next_observations: Tensor  # [batch, ...]


class ReplayBuffer:
    """The latest `capacity` transitions, each spanning `lookahead` steps or the rest of its episode."""

    def __init__(self, space: gym.Space, capacity: int, discount: float, lookahead: int = 1) -> None:
        self.capacity, self.discount, self.lookahead = capacity, discount, lookahead
        observations = np.zeros((capacity, *(space.shape or ())), space.dtype)
        actions, rewards = np.zeros(capacity, np.int64), np.zeros(capacity, np.float32)
        self._columns: tuple[np.ndarray, ...] = (observations, actions, rewards, rewards.copy(), observations.copy())
        self._waiting: deque[tuple[np.ndarray, int, float]] = deque()
        self._written = 0

    def __len__(self) -> int:
        return min(self._written, self.capacity)

    def add(
        self,
        observation: np.ndarray,
        action: int,
        reward: float,
        next_observation: np.ndarray,
        terminated: bool,
        truncated: bool,
    ) -> None:
        self._waiting.append((observation, action, reward))
        while len(self._waiting) >= (1 if terminated or truncated else self.lookahead):
            total = sum(self.discount**delay * step[2] for delay, step in enumerate(self._waiting))
            discount = 0.0 if terminated else self.discount ** len(self._waiting)
            row = (*self._waiting.popleft()[:2], total, discount, next_observation)
            for column, value in zip(self._columns, row, strict=True):
                column[self._written % self.capacity] = value
            self._written += 1

    def sample(self, size: int, random: np.random.Generator) -> Transitions:
        rows = random.integers(len(self), size=size)
        return Transitions(*(torch.from_numpy(column[rows]) for column in self._columns))
