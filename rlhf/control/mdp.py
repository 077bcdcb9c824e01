"""Finite Markov decision processes, as tables to solve and as environments to learn in."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import gymnasium as gym
import numpy as np

from rlhf.control.validation import check_counts
from rlhf.errors import UserError


class Outcome(NamedTuple):
    """One thing that can follow an action."""

    probability: float
    next_state: int
    reward: float = 0.0


@dataclass(frozen=True, eq=False)
class FiniteMDP:
    """A known model, stored as a few outcomes per action so that memory is linear in the states.

    An action whose probabilities are all zero is unavailable. A state with no action is terminal.
    """

    probabilities: np.ndarray  # [states, actions, outcomes]
    next_states: np.ndarray  # [states, actions, outcomes], integers
    rewards: np.ndarray  # [states, actions, outcomes]

    def __post_init__(self) -> None:
        shapes = {self.probabilities.shape, self.next_states.shape, self.rewards.shape}
        if len(shapes) != 1 or self.probabilities.ndim != 3:
            raise UserError(f"An MDP's arrays must share one [states, actions, outcomes] shape: {shapes}.")
        totals = self.probabilities.sum(-1)
        valid = (self.probabilities >= 0).all(-1) & ((totals == 0) | (abs(totals - 1) < 1e-6))
        if not valid.all():
            state, action = np.argwhere(~valid)[0]
            raise UserError(
                f"The probabilities of state {state}, action {action} must be non-negative and sum to 1, "
                f"not {self.probabilities[state, action].tolist()}."
            )
        if not np.isin(self.next_states, np.arange(self.num_states)).all():
            raise UserError(f"Next states must be whole numbers from 0 to {self.num_states - 1}.")
        if not np.isfinite(self.rewards).all():
            raise UserError("An MDP's rewards must be finite.")

    @classmethod
    def from_outcomes(
        cls, num_states: int, num_actions: int, outcomes: Mapping[tuple[int, int], Sequence[Outcome]]
    ) -> Self:
        """Build an MDP from the outcomes of each available `(state, action)`."""
        check_counts(num_states=num_states, num_actions=num_actions)
        shape = (num_states, num_actions, max([1, *map(len, outcomes.values())]))
        probabilities, next_states, rewards = np.zeros(shape), np.zeros(shape, np.int64), np.zeros(shape)
        for (state, action), listed in outcomes.items():
            if state not in range(num_states) or action not in range(num_actions):
                raise UserError(f"{(state, action)} is outside {num_states} states × {num_actions} actions.")
            for index, outcome in enumerate(listed):
                slot = state, action, index
                probabilities[slot], next_states[slot], rewards[slot] = Outcome(*outcome)
        return cls(probabilities, next_states, rewards)

    @property
    def num_states(self) -> int:
        return self.probabilities.shape[0]

    @property
    def num_actions(self) -> int:
        return self.probabilities.shape[1]

    @property
    def available(self) -> np.ndarray:
        """[states, actions], true where the action may be taken."""
        return self.probabilities.sum(-1) > 0

    @property
    def terminal(self) -> np.ndarray:
        """[states], true where the episode ends."""
        return self.available.sum(-1) == 0


def three_state_mdp() -> FiniteMDP:
    """Géron's example (Hands-On Machine Learning, figure 18-8). It has no terminal state."""
    return FiniteMDP.from_outcomes(
        num_states=3,
        num_actions=3,
        outcomes={
            (0, 0): [Outcome(0.7, 0, 10), Outcome(0.3, 1)],
            (0, 1): [Outcome(1.0, 0)],
            (0, 2): [Outcome(0.8, 0), Outcome(0.2, 1)],
            (1, 0): [Outcome(1.0, 1)],
            (1, 2): [Outcome(1.0, 2, -50)],
            (2, 1): [Outcome(0.8, 0, 40), Outcome(0.1, 1), Outcome(0.1, 2)],
        },
    )


class MDPEnv(gym.Env[int, int]):
    """Samples a finite MDP. Observations are state numbers; `info["action_mask"]` marks the legal actions."""

    def __init__(self, mdp: FiniteMDP, start: int = 0, max_steps: int = 100) -> None:
        check_counts(max_steps=max_steps)
        if start not in range(mdp.num_states) or mdp.terminal[start]:
            raise UserError(f"The start must be a state that is not terminal, not {start!r}.")
        self.mdp, self.start, self.max_steps = mdp, start, max_steps
        self.observation_space: gym.Space = gym.spaces.Discrete(mdp.num_states)
        self.action_space: gym.Space = gym.spaces.Discrete(mdp.num_actions)
        self.state, self._steps = start, 0
        self._available, self._terminal = mdp.available, mdp.terminal
        self._cumulative = mdp.probabilities.cumsum(-1)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[int, dict[str, Any]]:
        super().reset(seed=seed)
        self.state, self._steps = self.start, 0
        return self.state, self._info()

    def step(self, action: int) -> tuple[int, float, bool, bool, dict[str, Any]]:
        if not (0 <= action < self.mdp.num_actions and self._available[self.state, action]):
            raise UserError(f"Action {action} is not available in state {self.state}.")
        cumulative = self._cumulative[self.state, action]
        slot = self.state, action, cumulative.searchsorted(self.np_random.random() * cumulative[-1], "right")
        self.state, self._steps = int(self.mdp.next_states[slot]), self._steps + 1
        terminated, truncated = bool(self._terminal[self.state]), self._steps >= self.max_steps
        return self.state, float(self.mdp.rewards[slot]), terminated, truncated, self._info()

    def _info(self) -> dict[str, Any]:
        return {"action_mask": self._available[self.state].astype(np.int8)}
