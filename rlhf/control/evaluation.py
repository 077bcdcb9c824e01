"""Measuring a policy on fresh episodes."""

import numpy as np

from rlhf.control.environments import EnvSource, make_env
from rlhf.control.result import Policy, Stop
from rlhf.control.trajectories import play
from rlhf.control.validation import check_counts


def evaluate(env: EnvSource, policy: Policy, episodes: int = 100, seed: int = 0, horizon: int = 10_000) -> np.ndarray:
    """Undiscounted returns [episodes]. `horizon` steps end an episode that has no time limit of its own."""
    check_counts(episodes=episodes, horizon=horizon)
    seeds = np.random.default_rng(seed).integers(2**63, size=episodes).tolist()
    trajectories = play([make_env(env) for _ in seeds], seeds, policy, horizon)
    return np.array([trajectory.rewards.sum() for trajectory in trajectories])


def stop_at_return(env: EnvSource, target: float, every: int = 1000, episodes: int = 100) -> Stop:
    """A rule for one run: stop when a check, made every `every` steps, finds a mean return of `target`."""
    check_counts(every=every, episodes=episodes)
    checked = 0

    def reached(policy: Policy, steps: int) -> bool:
        nonlocal checked
        previous, checked = checked, steps // every
        if checked == previous:
            return False
        # A few episodes turn most policies away at a small part of the cost.
        counts = (min(5, episodes), episodes)
        return all(evaluate(env, policy, count, seed=steps + count).mean() >= target for count in counts)

    return reached
