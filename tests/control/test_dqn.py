import numpy as np
import pytest
import torch

from rlhf.control import DQNSettings, FiniteMDP, MDPEnv, Outcome, train
from rlhf.control.dqn import td_targets
from rlhf.control.replay import Transitions


@pytest.mark.parametrize(("double", "expected"), [(False, 1 + 0.5 * 8), (True, 1 + 0.5 * 2)])
def test_double_dqn_lets_the_online_network_choose_and_the_target_network_value(double, expected):
    zero = torch.zeros(1)
    batch = Transitions(zero, zero, torch.tensor([1.0]), torch.tensor([0.5]), zero)
    online, target = (lambda _: torch.tensor([[5.0, 3.0]])), (lambda _: torch.tensor([[2.0, 8.0]]))
    assert td_targets(batch, online, target, double).item() == expected


@pytest.mark.parametrize(("next_state", "value"), [(0, 2.0), (1, 1.0)])
def test_a_time_limit_bootstraps_and_termination_does_not(next_state, value):
    mdp = FiniteMDP.from_outcomes(2, 1, {(0, 0): [Outcome(1, next_state, reward=1)]})
    result = train(MDPEnv(mdp, max_steps=1), DQNSettings(steps=2000, discount=0.5))
    assert result.scores(np.array([0])).item() == pytest.approx(value, abs=0.02)
