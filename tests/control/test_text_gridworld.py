import pytest

from rlhf.control import GridWorld, TextGridWorld, finite_horizon_values, value_iteration


def test_replies_move_the_player_and_each_move_is_paid_for():
    world = TextGridWorld(GridWorld("S. XG", move_cost=0.25))
    assert world.reset(seed=0)[0] == "\n@./XG\n"
    assert world.step("Upon reflection: Right, not down.")[:4] == ("\n.@/XG\n", -0.25, False, False)
    assert world.step("down")[1:4] == (0.75, True, False)


def test_the_grids_step_limit_ends_an_episode():
    world = TextGridWorld(GridWorld("S.G", max_steps=2))
    world.reset()
    assert [world.step("left")[3] for _ in range(2)] == [False, True]


def test_a_reply_with_no_move_goes_anywhere_and_the_seed_says_where():
    def reached(seed):
        world = TextGridWorld(GridWorld("... .S. ..G"))
        world.reset(seed)
        return world.step("pass")[0]

    places = [reached(seed) for seed in range(40)]
    assert len(set(places)) == 4 and places == [reached(seed) for seed in range(40)]


def test_a_goal_counts_only_if_the_remaining_steps_reach_it():
    mdp = GridWorld("S..G", move_cost=0.1).mdp
    assert [finite_horizon_values(mdp, steps)[0] for steps in (2, 3, 9)] == pytest.approx([-0.2, 0.7, 0.7])
    slippery = TextGridWorld().grid.mdp
    assert finite_horizon_values(slippery, 300, 0.9) == pytest.approx(value_iteration(slippery, 0.9))
