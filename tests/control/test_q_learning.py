import numpy as np
import pytest

from rlhf.control import Decay, GridWorld, MDPEnv, QLearningSettings, q_value_iteration, three_state_mdp, train
from rlhf.control.q_learning import epsilon_greedy


def test_ties_are_broken_at_random():
    random = np.random.default_rng(0)
    assert {epsilon_greedy(np.array([1.0, 0.0, 1.0]), 0.0, random) for _ in range(50)} == {0, 2}


def test_epsilon_is_spread_evenly_over_the_available_actions():
    random = np.random.default_rng(0)
    actions = [epsilon_greedy(np.array([1.0, -np.inf, 0.0]), 0.4, random) for _ in range(3000)]
    assert np.bincount(actions) / 3000 == pytest.approx([0.8, 0, 0.2], abs=0.02)


def test_a_random_walk_learns_the_optimal_q_values():
    grid = GridWorld()
    result = train(grid, QLearningSettings(epsilon=1.0, learning_rate=1.0))
    states = np.flatnonzero(~grid.mdp.terminal)
    np.testing.assert_allclose(result.scores(states), q_value_iteration(grid.mdp, 0.9)[states], atol=1e-9)


def test_noisy_q_values_converge_across_frequent_time_limits():
    mdp = three_state_mdp()
    settings = QLearningSettings(steps=60_000, epsilon=1.0, learning_rate=Decay(0.05, 0.0))
    result = train(MDPEnv(mdp, start=2, max_steps=5), settings)
    np.testing.assert_allclose(result.scores(np.arange(3)), q_value_iteration(mdp, 0.9), atol=2.0)
