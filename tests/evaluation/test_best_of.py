import math
from itertools import combinations

import numpy as np
import pytest

from rlhf.evaluation.best_of import best_of_n, pass_at_k


def test_best_of_n_equals_the_mean_over_every_subset_with_ties_split():
    random = np.random.default_rng(0)
    rewards, judgements = random.integers(4, size=(5, 6)).astype(float), random.normal(size=(5, 6))
    curve = best_of_n(rewards, judgements)
    assert [point.n for point in curve] == [1, 2, 4, 6]
    for point in curve:
        subsets = np.array(list(combinations(range(6), point.n)))
        best = rewards[:, subsets].max(axis=2, keepdims=True)
        judged = judgements[:, subsets].mean(axis=2, where=rewards[:, subsets] == best)
        assert (point.reward.value, point.judge.value) == pytest.approx((best.mean(), judged.mean()))
    assert [point.kl for point in curve[:2]] == pytest.approx([0, math.log(2) - 0.5])


def test_best_of_n_skips_prompts_with_a_missing_reward():
    rewards = np.array([[1.0, 3.0], [9.0, np.nan]])
    assert [point.reward.value for point in best_of_n(rewards, rewards)] == [2, 3]


def test_pass_at_k_is_unbiased():
    passed = (np.random.default_rng(0).random((20_000, 8)) < 0.2).astype(float)
    found = {k: estimate.value for k, estimate in pass_at_k(passed).items()}
    assert found == pytest.approx({k: 1 - 0.8**k for k in (1, 2, 4, 8)}, abs=0.01)


def test_an_unscored_reply_neither_passes_nor_fails():
    found = pass_at_k(np.array([[1, np.nan], [0, 0]]))
    assert (found[1].value, found[2].value) == (0.5, 0)
