import numpy as np
import pytest

from rlhf.control import (
    FiniteMDP,
    GridWorld,
    MDPEnv,
    discounted_returns,
    greedy_policy,
    greedy_values,
    policy_evaluation,
    policy_iteration,
    q_value_iteration,
    three_state_mdp,
    value_iteration,
)
from rlhf.errors import UserError

GRID_VALUES = [0.59049, 0.6561, 0.729, 0.81, 0.6561, 0, 0.81, 0.9, 0.729, 0.81, 0.9, 1, 0.81, 0.9, 1, 0]
THREE_STATE_Q = [
    [18.91891892, 17.02702702, 13.62162162],
    [0, -np.inf, -4.87971488],
    [-np.inf, 50.13365013, -np.inf],
]
SOLVERS = {
    "value": value_iteration,
    "q_value": lambda mdp, discount: greedy_values(q_value_iteration(mdp, discount)),
    "policy": lambda mdp, discount: policy_evaluation(mdp, policy_iteration(mdp, discount), discount),
}


def test_returns_are_discounted_from_each_step():
    assert discounted_returns([10, 0, -50], 0.8) == pytest.approx([-22, -40, -50])
    assert len(discounted_returns([], 0.8)) == 0


@pytest.mark.parametrize("name", SOLVERS)
def test_each_solver_gives_the_known_values(name):
    assert SOLVERS[name](GridWorld().mdp, 0.9) == pytest.approx(GRID_VALUES, abs=1e-6)
    assert SOLVERS[name](three_state_mdp(), 0.9) == pytest.approx(np.max(THREE_STATE_Q, 1), abs=1e-6)


def test_q_value_iteration_gives_the_known_table():
    np.testing.assert_allclose(q_value_iteration(three_state_mdp(), 0.9), THREE_STATE_Q, atol=1e-6, rtol=0)


@pytest.mark.parametrize(("discount", "best"), [(0.9, [0, 0, 1]), (0.95, [0, 2, 1])])
def test_a_patient_agent_pays_to_leave_the_middle_state(discount, best):
    assert greedy_policy(q_value_iteration(three_state_mdp(), discount)).tolist() == best
    assert policy_iteration(three_state_mdp(), discount).tolist() == best


@pytest.mark.parametrize("discount", [0.0, 0.5, 0.99])
def test_solvers_agree_on_a_random_mdp(discount):
    random, shape = np.random.default_rng(0), (20, 3, 4)
    mdp = FiniteMDP(random.dirichlet(np.ones(4), shape[:2]), random.integers(20, size=shape), random.normal(size=shape))
    for name in ("value", "q_value"):
        assert SOLVERS[name](mdp, discount) == pytest.approx(SOLVERS["policy"](mdp, discount), abs=1e-8)


def test_the_tolerance_bounds_the_error_and_not_just_the_last_change():
    exact = SOLVERS["policy"](three_state_mdp(), 0.99)
    assert 1e-3 < abs(value_iteration(three_state_mdp(), 0.99, tolerance=0.1) - exact).max() <= 0.1


def test_a_stochastic_policys_value_is_its_mean_sampled_return():
    grid, random, returns = GridWorld("S. XG", slip=0.2), np.random.default_rng(0), []
    chances = np.array([0.1, 0.5, 0.3, 0.1])
    env = MDPEnv(grid.mdp)
    for seed in range(2000):
        env.reset(seed=seed)
        rewards, ended = [], False
        while not ended:
            _, reward, ended, _, _ = env.step(random.choice(4, p=chances))
            rewards.append(reward)
        returns.append(discounted_returns(rewards, 0.8)[0])
    value = policy_evaluation(grid.mdp, np.tile(chances, (4, 1)), 0.8)[0]
    assert value == pytest.approx(np.mean(returns), abs=0.04)


@pytest.mark.parametrize("name", SOLVERS)
@pytest.mark.parametrize("discount", [1.0, -0.1, np.nan])
def test_a_discount_that_need_not_converge_is_refused(name, discount):
    with pytest.raises(UserError, match="discount"):
        SOLVERS[name](three_state_mdp(), discount)


@pytest.mark.parametrize("policy", [[0, 1, 1], [0, 0, 7], [0, 0], np.full((3, 3), 1 / 3)])
def test_an_impossible_policy_is_refused(policy):
    with pytest.raises(UserError, match="policy"):
        policy_evaluation(three_state_mdp(), policy, 0.9)
