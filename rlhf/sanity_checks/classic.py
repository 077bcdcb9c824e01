"""Known answers of the grid world, the three-state MDP and CartPole."""

from collections.abc import Iterator

import numpy as np
import torch

from rlhf import control
from rlhf.core.advantages import generalized_advantages
from rlhf.sanity_checks.outcome import Outcome

DISCOUNT = 0.9
GRID_VALUES = [0.59049, 0.6561, 0.729, 0.81, 0.6561, 0, 0.81, 0.9, 0.729, 0.81, 0.9, 1, 0.81, 0.9, 1, 0]
# Géron, Hands-On Machine Learning, figure 18-8: the available actions of each state in turn.
THREE_STATE_Q = [18.91891892, 17.02702702, 13.62162162, 0, -4.87971488, 50.13365013]
_SHORTEST_PATH = 7  # states, from the start to the goal
_CARTPOLE_SOLVED = 475

Curves = dict[str, control.Result]


def solvers() -> Iterator[Outcome]:
    grid, three = control.GridWorld().mdp, control.three_state_mdp()
    found = {
        "value iteration": control.value_iteration(grid, DISCOUNT),
        "policy iteration": control.policy_evaluation(grid, control.policy_iteration(grid, DISCOUNT), DISCOUNT),
    }
    for name, values in found.items():
        yield Outcome.at_most(f"Grid, {name}: error of V*", np.abs(values - GRID_VALUES).max(), 1e-6)
    q_values = control.q_value_iteration(three, DISCOUNT)
    error = np.abs(q_values[np.isfinite(q_values)] - THREE_STATE_Q).max()
    yield Outcome.at_most("Three states: error of Q*", error, 1e-6)
    action = control.policy_iteration(three, 0.95)[1]
    yield Outcome("Three states: s1's action at γ 0.95", "a2", f"a{action}", action == 2)


def advantages() -> Iterator[Outcome]:
    """Along a shortest path, V* leaves no advantage. Raise one value, and the effect on each step is known."""
    values = torch.tensor([[GRID_VALUES[state] for state in (0, 1, 2, 3, 7, 11)]])
    rewards, mask, gae_lambda = torch.tensor([[0.0, 0, 0, 0, 0, 1]]), torch.ones(1, 6, dtype=torch.bool), 0.5
    values[0, 3] += 1
    expected = [*(DISCOUNT * (1 - gae_lambda) * (DISCOUNT * gae_lambda) ** gap for gap in (2, 1, 0)), -1, 0, 0]
    measured = generalized_advantages(rewards, values, torch.zeros(1), mask, DISCOUNT, gae_lambda)[0]
    yield Outcome.at_most("Grid, GAE: error of advantages", np.abs(measured.numpy() - expected).max(), 1e-6)


def grid_learners(seed: int, curves: Curves) -> Iterator[Outcome]:
    grid = control.GridWorld()
    for name, settings in control.GRID_WORLD.items():
        seeds = range(seed, seed + (10 if name in ("q_learning", "dqn") else 1))
        results = [control.train(grid, settings, seed=each) for each in seeds]
        paths = [grid.path(result.policy(np.arange(len(GRID_VALUES)))) for result in results]
        solved = sum(len(path) == _SHORTEST_PATH and path[-1] == len(GRID_VALUES) - 1 for path in paths)
        curves[name], runs = results[0], len(seeds)
        yield Outcome(f"Grid, {name}: shortest path", f"{runs} of {runs} seeds", f"{solved} of {runs}", solved == runs)


def cartpole(seed: int, curves: Curves) -> Iterator[Outcome]:
    for name in ("dqn", "ppo"):
        solved = 0
        for each in range(seed, seed + 5):
            stop = control.stop_at_return("CartPole-v1", 490)
            curves[name] = result = control.train("CartPole-v1", control.CARTPOLE[name], seed=each, stop=stop)
            solved += control.evaluate("CartPole-v1", result.policy, seed=10**6 + each).mean() >= _CARTPOLE_SOLVED
        yield Outcome(f"CartPole, {name}: return {_CARTPOLE_SOLVED}", "≥ 4 of 5 seeds", f"{solved} of 5", solved >= 4)
