from dataclasses import replace

import numpy as np
import pytest
import torch

from rlhf.control import CARTPOLE, GRID_WORLD, GridWorld, evaluate, stop_at_return, train
from rlhf.errors import UserError

STATES = np.arange(16)
ONE_OF_EACH_KIND = ["q_learning", "dqn", "ppo"]


@pytest.mark.parametrize("name", GRID_WORLD)
def test_every_learner_finds_a_shortest_path(name):
    grid = GridWorld()
    for seed in range(10 if name in ("q_learning", "dqn") else 1):
        path = grid.path(train(grid, GRID_WORLD[name], seed).policy(STATES))
        assert (len(path), path[-1]) == (7, 15), f"seed {seed} takes {path}"


@pytest.mark.parametrize("name", CARTPOLE)
def test_every_learner_balances_the_pole(name):
    # Acting at random scores about 22. The full target of 475 belongs to the benchmark.
    stop = stop_at_return("CartPole-v1", 300, episodes=10)
    result = train("CartPole-v1", CARTPOLE[name], seed=0, stop=stop)
    assert evaluate("CartPole-v1", result.policy, episodes=10).mean() > 150


def test_ppos_last_round_cannot_pass_the_published_budget():
    assert CARTPOLE["ppo"].steps + 500 * CARTPOLE["ppo"].episodes_per_round <= 100_000


@pytest.mark.parametrize("name", ONE_OF_EACH_KIND)
def test_a_run_depends_on_its_seed_and_leaves_the_global_generator_alone(name):
    state, settings = torch.get_rng_state(), replace(GRID_WORLD[name], steps=600)
    first, again, other = (train(GridWorld(slip=0.2), settings, seed) for seed in (0, 0, 1))
    assert first.curve == again.curve != other.curve
    assert np.array_equal(first.scores(STATES), again.scores(STATES))
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("name", ONE_OF_EACH_KIND)
def test_training_ends_as_soon_as_the_rule_says_so(name):
    asked = []
    result = train(GridWorld(), GRID_WORLD[name], stop=lambda _, steps: asked.append(steps) or steps >= 300)
    assert asked[-2] < 300 <= asked[-1] == result.steps


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("dqn", {"discount": 0.5}),
        ("dqn", {"double": True}),
        ("dqn", {"lookahead": 3}),
        ("dqn", {"learning_rate": 0.02}),
        ("dqn", {"epsilon": 0.5}),
        ("dqn", {"hidden": ()}),
        ("dqn", {"capacity": 50}),
        ("dqn", {"batch_size": 8}),
        ("dqn", {"steps_per_round": 100}),
        ("dqn", {"updates_per_round": 2}),
        ("ppo", {"episodes_per_round": 4}),
        ("ppo", {"horizon": 5}),
        ("ppo", {"learning_rate": 0.02}),
        ("ppo", {"critic_learning_rate": 0.02}),
        ("ppo", {"hidden": (8, 8)}),
        ("grpo", {"group_size": 4}),
    ],
)
def test_every_setting_changes_what_is_learned(name, change):
    settings = replace(GRID_WORLD[name], steps=400)
    plain, changed = (train(GridWorld(), each).scores(STATES) for each in (settings, replace(settings, **change)))
    assert not np.array_equal(plain, changed)


@pytest.mark.parametrize("name", ONE_OF_EACH_KIND)
@pytest.mark.parametrize("change", [{"steps": 0}, {"steps": 1e4}, {"learning_rate": float("nan")}])
def test_a_bad_setting_is_named(name, change):
    with pytest.raises(UserError, match=next(iter(change))):
        replace(GRID_WORLD[name], **change)


@pytest.mark.parametrize(
    ("env", "name", "message"),
    [
        ("NoSuchWorld-v0", "dqn", "NoSuchWorld"),
        ("Pendulum-v1", "ppo", "Discrete actions"),
        ("CartPole-v1", "q_learning", "Discrete observations"),
        ("Blackjack-v1", "dqn", "Box or Discrete"),
        (GridWorld, "dqn", "instance"),
    ],
)
def test_an_unsuitable_environment_is_refused(env, name, message):
    with pytest.raises(UserError, match=message):
        train(env, GRID_WORLD[name])
