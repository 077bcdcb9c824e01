import numpy as np

from rlhf.control import GridWorld, evaluate, stop_at_return


def always(action):
    return lambda observations: np.full(len(observations), action)


def test_episodes_differ_from_each_other_and_repeat_with_the_seed():
    first, again, other = (evaluate("CartPole-v1", always(0), 20, seed) for seed in (0, 0, 1))
    assert len(set(first)) > 1
    assert first.tolist() == again.tolist() != other.tolist()


def test_the_horizon_ends_an_episode_that_has_no_time_limit():
    assert evaluate("CliffWalking-v1", always(0), episodes=2, horizon=7).tolist() == [-7, -7]


def test_the_callers_environment_is_not_stepped():
    grid = GridWorld("S.G")
    assert evaluate(grid, always(1), episodes=2).tolist() == [1, 1]
    assert grid.state == grid.start


def test_the_stopping_rule_waits_for_its_turn_and_for_the_target():
    stop = stop_at_return(GridWorld("S.G"), target=1, every=10, episodes=8)
    calls = [(always(1), 9), (always(0), 12), (always(1), 19), (always(1), 21)]
    assert [stop(*call) for call in calls] == [False, False, False, True]
