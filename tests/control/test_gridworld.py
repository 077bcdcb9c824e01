import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from rlhf.control import GridWorld, value_iteration
from rlhf.errors import UserError

UP, RIGHT, DOWN, LEFT = range(4)


def test_it_passes_gymnasiums_checks():
    check_env(GridWorld(slip=0.2), skip_render_check=True)


@pytest.mark.parametrize(
    ("actions", "last"),
    [
        ([UP, LEFT], (0, 0.0, False)),
        ([RIGHT] * 4, (3, 0.0, False)),
        ([DOWN, LEFT], (4, 0.0, False)),
        ([RIGHT, DOWN], (5, -1.0, True)),
        ([DOWN] * 3 + [RIGHT] * 3, (15, 1.0, True)),
    ],
)
def test_moves_edges_and_ends_follow_the_rules(actions, last):
    grid = GridWorld()
    grid.reset(seed=0)
    assert [grid.step(action) for action in actions][-1][:3] == last


def test_a_wall_forces_the_long_way_round():
    grid = GridWorld("S#G ...")
    assert value_iteration(grid.mdp, 0.5)[grid.start] == pytest.approx(0.5**3)


def test_a_slip_goes_to_either_side_and_never_back():
    mdp = GridWorld("... .S. ...", slip=0.3).mdp
    chances = np.bincount(mdp.next_states[4, UP], mdp.probabilities[4, UP], minlength=9)
    assert chances == pytest.approx([0, 0.7, 0, 0.15, 0, 0.15, 0, 0, 0])


def test_a_large_grids_start_is_worth_its_discounted_distance():
    assert value_iteration(GridWorld.of_size(30, 50).mdp, 0.99)[0] == pytest.approx(0.99 ** (29 + 49 - 1))


def test_a_policy_prints_as_arrows():
    assert GridWorld("S.# .XG").arrows(np.array([RIGHT, LEFT, 0, DOWN, 0, 0])) == "→ ← #\n↓ X G"


def test_a_path_stops_at_an_end_or_at_its_first_repeat():
    grid = GridWorld("S.G")
    assert grid.path(np.array([RIGHT, RIGHT, UP])) == [0, 1, 2]
    assert grid.path(np.array([RIGHT, LEFT, UP])) == [0, 1, 0]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: GridWorld("S.. .G"), "one length"),
        (lambda: GridWorld(""), "one length"),
        (lambda: GridWorld("S?G"), "made of"),
        (lambda: GridWorld("SSG"), "exactly one S"),
        (lambda: GridWorld(slip=1.5), "slip"),
        (lambda: GridWorld(max_steps=0), "max_steps"),
        (lambda: GridWorld.of_size(1, 1), "two cells"),
        (lambda: GridWorld().arrows(np.zeros(3, int)), "16 cells"),
    ],
)
def test_bad_arguments_are_refused(build, message):
    with pytest.raises(UserError, match=message):
        build()
