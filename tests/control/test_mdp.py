import numpy as np
import pytest

from rlhf.control import FiniteMDP, MDPEnv, Outcome, three_state_mdp
from rlhf.errors import UserError


def test_sampled_outcomes_follow_the_table():
    env = MDPEnv(three_state_mdp(), start=2)
    env.reset(seed=0)
    seen = []
    for _ in range(4000):
        env.reset()
        seen.append(env.step(1)[:2])
    assert set(seen) == {(0, 40.0), (1, 0.0), (2, 0.0)}
    assert np.bincount([state for state, _ in seen]) / 4000 == pytest.approx([0.8, 0.1, 0.1], abs=0.02)


def test_a_time_limit_truncates_without_terminating():
    env = MDPEnv(three_state_mdp(), max_steps=2)
    for _ in range(2):
        env.reset(seed=0)
        assert [env.step(1)[2:4] for _ in range(2)] == [(False, False), (False, True)]


@pytest.mark.parametrize("action", [1, -1, 3])
def test_an_unavailable_action_is_masked_and_refused(action):
    env = MDPEnv(three_state_mdp(), start=1)
    assert env.reset(seed=0)[1]["action_mask"].tolist() == [1, 0, 1]
    with pytest.raises(UserError, match="not available in state 1"):
        env.step(action)


@pytest.mark.parametrize(
    ("outcomes", "message"),
    [
        ({(0, 0): [Outcome(0.5, 1)]}, "sum to 1"),
        ({(0, 0): [Outcome(1.5, 1), Outcome(-0.5, 0)]}, "non-negative"),
        ({(0, 0): [Outcome(np.nan, 1)]}, "sum to 1"),
        ({(0, 0): [Outcome(1, 2)]}, "Next states"),
        ({(0, 0): [Outcome(1, -1)]}, "Next states"),
        ({(0, 0): [Outcome(1, 1, np.inf)]}, "finite"),
        ({(0, 1): [Outcome(1, 1)]}, "outside"),
    ],
)
def test_a_malformed_table_is_refused(outcomes, message):
    with pytest.raises(UserError, match=message):
        FiniteMDP.from_outcomes(2, 1, outcomes)


def test_an_episode_cannot_start_in_a_terminal_state():
    with pytest.raises(UserError, match="start"):
        MDPEnv(FiniteMDP.from_outcomes(2, 1, {(0, 0): [Outcome(1, 1)]}), start=1)
