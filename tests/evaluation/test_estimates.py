import numpy as np
import pytest
from scipy import stats

from rlhf.evaluation.estimates import by_prompt, mean, mean_score, share
from rlhf.evaluation.wins import outcome

TRIALS = 2000
AT_LEAST = 0.935  # three standard errors of the simulation below 95%


def coverage(estimate, truth):
    covered = np.mean([(found := estimate()).low <= truth <= found.high for _ in range(TRIALS)])
    print(f"coverage {covered:.1%}")
    return covered


@pytest.mark.parametrize("prompts", [5, 20, 200])
@pytest.mark.parametrize("k", [1, 4])
@pytest.mark.parametrize("truth", [0.02, 0.5, 0.75, 0.98])
def test_the_win_rate_interval_covers_for_few_prompts_and_near_the_ends(truth, k, prompts):
    random = np.random.default_rng(0)
    lead = stats.norm.ppf(truth) * np.sqrt(3)

    def estimate():
        prompt, ours, theirs = (random.normal(size=(prompts, *shape)) for shape in [(1, 1), (k, 1), (1, k)])
        return share(by_prompt(outcome(lead + prompt + ours - theirs)))

    covered = coverage(estimate, truth)
    assert covered >= AT_LEAST
    if prompts == 200 and truth == 0.5:
        assert covered <= 0.98, "wider than it needs to be"


@pytest.mark.parametrize("prompts", [10, 200])
@pytest.mark.parametrize("truth", [0.5, 0.9])
def test_the_interval_covers_when_prompts_hold_unequal_numbers_of_correlated_pairs(truth, prompts):
    random = np.random.default_rng(0)

    def estimate():
        pairs = random.choice([1, 1, 1, 6, 28], prompts)
        right = random.binomial(pairs, random.beta(truth, 1 - truth, prompts))
        return share(right / pairs, pairs.astype(float))

    assert coverage(estimate, truth) >= AT_LEAST


@pytest.mark.parametrize(
    ("family", "prompts"), [("norm", 5), ("norm", 200), ("expon", 20), ("expon", 200), ("gibrat", 100)]
)
def test_the_interval_of_a_mean_covers_for_skewed_values_too(family, prompts):
    distribution = getattr(stats, family)
    draws = iter(distribution.rvs(size=(TRIALS, prompts), random_state=0))
    assert AT_LEAST <= coverage(lambda: mean(next(draws)), distribution.mean()) <= 0.985


@pytest.mark.parametrize(("wins", "prompts"), [(0, 1), (0, 10), (3, 10), (10, 10), (180, 200)])
def test_on_wins_and_losses_the_interval_is_clopper_pearsons(wins, prompts):
    found = share((np.arange(prompts) < wins).astype(float))
    assert (found.low, found.high) == pytest.approx(stats.binomtest(wins, prompts).proportion_ci())


def test_a_probability_that_was_always_high_may_still_be_low_on_an_unseen_prompt():
    assert mean_score(np.linspace(0.98, 0.99, 10)[:, None]).low < 0.8


def test_missing_values_are_left_out_and_each_prompt_counts_once():
    table = np.array([[2, np.nan, np.nan], [4, 4, 4], [np.nan] * 3])
    assert mean_score(table).value == 3
    assert not mean_score(table[2:])


def test_one_prompt_gives_a_mean_but_no_interval():
    assert f"{mean(np.array([2.0])):.1f}" == "2.0"
    assert np.isnan(mean(np.array([2.0])).low)
