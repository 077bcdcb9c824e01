import gymnasium as gym
import numpy as np
import pytest
import torch

from rlhf.control.actor_critic import ActorCritic
from rlhf.control.collector import Collector


@pytest.fixture
def agent():
    agent = ActorCritic(gym.make("CartPole-v1"), (8,), with_critic=True, seed=0)
    with torch.no_grad():
        agent.actor.layers[-1].bias += torch.tensor([0.0, 1.0])
    return agent


def collector(agent, groups=2, group_size=3, horizon=500):
    return Collector("CartPole-v1", agent, groups=groups, group_size=group_size, horizon=horizon, seed=0)


def test_a_group_shares_its_start_but_not_its_actions(agent):
    source = collector(agent)
    episodes = [*source.collect(0).episodes, *source.collect(1).episodes]
    starts = [tuple(episode.trace.observations[0]) for episode in episodes]
    assert [episode.group for episode in episodes[:6]] == [0, 0, 0, 1, 1, 1]
    assert [starts.index(start) for start in starts] == [0, 0, 0, 3, 3, 3, 6, 6, 6, 9, 9, 9]
    assert len({tuple(episode.trace.actions) for episode in episodes[:3]}) > 1


def test_a_cut_episode_ends_in_the_critics_value_and_a_finished_one_in_zero(agent):
    episodes = collector(agent, groups=8, horizon=14).collect(0).episodes
    assert {episode.trace.terminated for episode in episodes} == {True, False}
    for episode in episodes:
        last_value = agent.critic.scores(episode.trace.observations)[-1, 0]
        assert last_value != 0
        assert episode.final_value == pytest.approx(0 if episode.trace.terminated else last_value, abs=1e-7)


def test_actions_are_drawn_with_the_recorded_probabilities(agent):
    episodes = collector(agent, groups=60).collect(0).episodes
    actions = np.concatenate([episode.trace.actions for episode in episodes])
    chances = torch.cat([episode.logprobs for episode in episodes]).exp().numpy()
    assert actions.mean() == pytest.approx(chances[actions == 1].mean(), abs=0.025)


def test_every_step_of_every_episode_is_counted(agent):
    source = collector(agent)
    lengths = [len(episode.rewards) for draw in range(2) for episode in source.collect(draw).episodes]
    assert source.steps == sum(lengths)
    assert [point.episode_return for point in source.curve] == lengths
