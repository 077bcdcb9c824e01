import numpy as np
import pytest
from scipy import stats

from rlhf.evaluation.wins import contest


def lengths(random, typical, prompts=200, k=4):
    return (typical * random.lognormal(0, 0.4, (prompts, k))).round()


def test_every_pair_of_a_prompt_plays_and_ties_count_half():
    ours, theirs = np.array([[1.0, 3.0], [0.0, np.nan]]), np.array([[1.0, 2.0], [5.0, 5.0]])
    found = contest(ours, theirs, np.ones((2, 2)), np.ones((2, 2)))
    assert found.win_rate.value == pytest.approx(((0.5 + 0 + 1 + 1) / 4 + 0) / 2)
    assert found.gain.value == pytest.approx((0.5 - 5) / 2)


def test_copies_of_a_sample_do_not_narrow_the_interval():
    tables = np.random.default_rng(0).random((4, 30, 1))
    assert contest(*tables.repeat(8, axis=2)).win_rate == contest(*tables).win_rate


@pytest.mark.parametrize("reward_model", [np.sqrt, np.negative])
def test_a_scorer_that_sees_only_length_gives_exactly_a_half_under_control(reward_model):
    random = np.random.default_rng(0)
    ours, theirs = lengths(random, 35), lengths(random, 20)
    found = contest(reward_model(ours), reward_model(theirs), ours, theirs)
    assert abs(found.win_rate.value - 0.5) > 0.25
    assert found.controlled.value == pytest.approx(0.5)


@pytest.mark.parametrize(("lead", "taste_for_length"), [(0, 2), (1, 0)])
@pytest.mark.parametrize("prompts", [15, 100])
def test_the_controlled_interval_covers_the_win_rate_owed_to_quality(prompts, lead, taste_for_length):
    random = np.random.default_rng(0)
    truth, covered = stats.norm.cdf(lead / np.sqrt(2)), []
    for _ in range(300):
        sizes = lengths(random, 30, prompts), lengths(random, 20, prompts)
        ours, theirs = random.normal(taste_for_length * np.log1p(sizes))
        found = contest(ours + lead, theirs, *sizes).controlled
        covered.append(found.low <= truth <= found.high)
    print(f"coverage {np.mean(covered):.1%}")
    assert np.mean(covered) >= 0.93


@pytest.mark.parametrize("k", [1, 4])
def test_lengths_far_apart_are_not_controlled_but_their_effect_is_predicted(k):
    random = np.random.default_rng(0)
    ours, theirs = lengths(random, 200, k=k), lengths(random, 20, k=k)
    found = contest(np.log1p(ours) + 5, np.log1p(theirs), ours, theirs)
    assert not found.controlled
    assert found.gain_from_length.value == pytest.approx(found.gain.value - 5)
