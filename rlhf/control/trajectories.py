"""Playing episodes."""

from collections.abc import Sequence
from dataclasses import dataclass

import gymnasium as gym
import numpy as np

from rlhf.control.result import Policy


@dataclass(frozen=True)
class Trajectory:
    observations: np.ndarray  # [decisions + 1, ...], ending with where the last action led
    actions: np.ndarray  # [decisions]
    rewards: np.ndarray  # [decisions]
    terminated: bool  # false if only a time limit ended it


def play(envs: Sequence[gym.Env], seeds: Sequence[int], policy: Policy, horizon: int) -> list[Trajectory]:
    """One episode of at most `horizon` steps in each environment, with one call of the policy a step."""
    # Observations are copied because an environment may reuse its array.
    observations = [[np.array(env.reset(seed=seed)[0])] for env, seed in zip(envs, seeds, strict=True)]
    actions: list[list[int]] = [[] for _ in envs]
    rewards: list[list[float]] = [[] for _ in envs]
    terminated, truncated = [False] * len(envs), [False] * len(envs)
    for _ in range(horizon):
        running = [row for row in range(len(envs)) if not (terminated[row] or truncated[row])]
        if not running:
            break
        chosen = policy(np.array([observations[row][-1] for row in running])).tolist()
        for row, action in zip(running, chosen, strict=True):
            observation, reward, terminated[row], truncated[row], _ = envs[row].step(action)
            observations[row].append(np.array(observation))
            actions[row].append(action)
            rewards[row].append(float(reward))
    return [
        Trajectory(np.array(observations[row]), np.array(actions[row]), np.array(rewards[row]), bool(ended))
        for row, ended in enumerate(terminated)
    ]
