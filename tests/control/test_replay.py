import gymnasium as gym
import numpy as np
import pytest

from rlhf.control.replay import ReplayBuffer


def contents(replay):
    batch = replay.sample(200, np.random.default_rng(0))
    return sorted(set(zip(*(column.tolist() for column in vars(batch).values()), strict=True)))


@pytest.mark.parametrize("terminated", [True, False])
def test_a_lookahead_stops_at_the_episodes_end_and_only_termination_drops_the_future(terminated):
    replay = ReplayBuffer(gym.spaces.Discrete(10), capacity=10, discount=0.5, lookahead=2)
    replay.add(0, 1, 1.0, 1, False, False)
    replay.add(1, 0, 2.0, 2, False, False)
    replay.add(2, 1, 4.0, 3, terminated, not terminated)
    replay.add(7, 0, 64.0, 8, False, False)
    assert contents(replay) == [
        (0, 1, 2.0, 0.25, 2),
        (1, 0, 4.0, 0.0 if terminated else 0.25, 3),
        (2, 1, 4.0, 0.0 if terminated else 0.5, 3),
    ]


def test_a_full_buffer_forgets_the_oldest():
    replay = ReplayBuffer(gym.spaces.Discrete(10), capacity=3, discount=0.5)
    for state in range(5):
        replay.add(state, 0, 0.0, state + 1, False, False)
    assert [row[0] for row in contents(replay)] == [2, 3, 4]
