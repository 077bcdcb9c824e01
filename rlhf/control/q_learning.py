"""Tabular Q-learning (Watkins, 1989)."""

from dataclasses import dataclass, field

import numpy as np

from rlhf.control.environments import EnvSource, make_env, size_of
from rlhf.control.result import CurvePoint, Result, Stop, greedy
from rlhf.control.schedule import Decay, value_at
from rlhf.control.solvers import greedy_values
from rlhf.control.validation import check_counts, check_fractions, check_positive


@dataclass(frozen=True)
class QLearningSettings:
    steps: int = 20_000  # environment steps
    discount: float = 0.9
    learning_rate: float | Decay = field(default=Decay(0.5, 0.01))  # noisy targets need it to fall
    epsilon: float | Decay = field(default=Decay(1.0, 0.1, fraction=0.8))  # chance of a random action

    def __post_init__(self) -> None:
        check_counts(steps=self.steps)
        learning_rate, epsilon = value_at(self.learning_rate, 0), value_at(self.epsilon, 0)
        check_fractions(discount=self.discount, learning_rate=learning_rate, epsilon=epsilon)
        check_positive(learning_rate=learning_rate)


def epsilon_greedy(q_values: np.ndarray, epsilon: float, random: np.random.Generator) -> int:
    """One action for `q_values` [actions], never one that is worth −inf.

    Ties are broken at random. Taking the first would push an untrained agent into the same wall for ever.
    """
    explore = random.random() < epsilon
    (candidates,) = np.nonzero(q_values > -np.inf if explore else q_values == q_values.max())
    return int(candidates[random.integers(len(candidates))])


def train_q_learning(env: EnvSource, settings: QLearningSettings, seed: int = 0, stop: Stop | None = None) -> Result:
    """Move Q(s, a) toward r + discount · max Q(s′, ·) after each step. Honours `info["action_mask"]`."""
    env, random = make_env(env), np.random.default_rng(seed)
    q_values = np.zeros((size_of(env.observation_space, "observations"), size_of(env.action_space, "actions")))

    def rule_out(state: int, info: dict) -> None:
        if "action_mask" in info:
            q_values[state, np.logical_not(info["action_mask"])] = -np.inf

    def scores(states: np.ndarray) -> np.ndarray:
        return q_values[np.asarray(states)]

    curve, episode_return = [], 0.0
    state, info = env.reset(seed=int(random.integers(2**63)))
    for step in range(1, settings.steps + 1):
        progress = (step - 1) / settings.steps
        rule_out(state, info)
        action = epsilon_greedy(q_values[state], value_at(settings.epsilon, progress), random)
        next_state, reward, terminated, truncated, info = env.step(action)
        rule_out(next_state, info)

        # A time limit ends the episode but not the future, so only termination drops the next value.
        future = 0.0 if terminated else greedy_values(q_values[next_state])
        error = float(reward) + settings.discount * future - q_values[state, action]
        q_values[state, action] += value_at(settings.learning_rate, progress) * error

        state, episode_return = next_state, episode_return + float(reward)
        if terminated or truncated:
            curve.append(CurvePoint(step, episode_return))
            (state, info), episode_return = env.reset(), 0.0
            if stop and stop(greedy(scores), step):
                break
    return Result(scores, tuple(curve), step)
