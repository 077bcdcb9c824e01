import json
import math
from dataclasses import replace

import numpy as np
import pytest
from scipy.special import expit

from rlhf.errors import UserError
from rlhf.evaluation import ScoredPair, assess_reward_model
from rlhf.evaluation.reward_report import ABOVE_BASELINES, ONLY_CHANCE, ONLY_LENGTH


def labelled_pairs(score, count=2000):
    """Labels follow Bradley-Terry on a merit that grows a little with length."""
    random = np.random.default_rng(0)
    pairs = []
    for group in range(count):
        tokens = random.integers(5, 100, size=2)
        merit = random.normal(0.02 * tokens, 1.5)
        won, lost = (0, 1) if random.random() < expit(merit[0] - merit[1]) else (1, 0)
        scores = score(merit[won], tokens[won]), score(merit[lost], tokens[lost])
        pairs.append(ScoredPair(group, "prompt", "chosen", "rejected", *scores, tokens[won], tokens[lost]))
    return pairs


def assess(score):
    return assess_reward_model(labelled_pairs(score), {})


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_constant_model_scores_a_half(tmp_path):
    found = assess(lambda merit, tokens: 0.35)
    assert (found.accuracy.value, found.verdict, found.mistakes) == (0.5, ONLY_CHANCE, [])
    assert found.loss == pytest.approx(math.log(2))
    found.write(tmp_path)
    figures = json.loads((tmp_path / "report.json").read_text(), parse_constant=pytest.fail)
    assert (figures["format"], figures["accuracy"]["value"], figures["length_correlation"]) == (1, 0.5, None)


def test_the_true_model_is_calibrated_and_draws_no_warning():
    found = assess(lambda merit, tokens: merit)
    assert (found.verdict, len(found.reasons)) == (ABOVE_BASELINES, 1)
    assert found.calibration_error < 0.03


def test_stretched_scores_are_overconfident():
    found = assess(lambda merit, tokens: 10 * merit)
    assert found.calibration_error > 0.1
    assert "overconfident" in found.reasons[-1]


def test_a_model_that_learned_only_length_is_told_apart():
    found = assess(lambda merit, tokens: 0.01 * tokens)
    assert (found.verdict, found.accuracy) == (ONLY_LENGTH, found.longer_wins)
    assert (found.accuracy_chosen_longer.value, found.accuracy_chosen_shorter.value) == (1, 0)
    assert found.length_correlation == pytest.approx(1)
    assert all(each.score.value == pytest.approx(0.01 * each.tokens, abs=0.01) for each in found.score_by_length)
    assert "favours long answers" in found.reasons[1]


def test_where_labels_favour_short_answers_that_is_the_baseline_to_beat():
    pairs = [
        replace(pair, chosen_tokens=200 - pair.chosen_tokens, rejected_tokens=200 - pair.rejected_tokens)
        for pair in labelled_pairs(lambda merit, tokens: 0.01 * tokens)
    ]
    found = assess_reward_model(pairs, {})
    assert found.verdict == ONLY_LENGTH
    assert "picking the shorter" in found.reasons[0]


def test_swapped_labels_are_pointed_out():
    assert "swapped" in assess(lambda merit, tokens: -merit).reasons[1]


def test_more_pairs_of_the_same_prompts_do_not_narrow_the_interval():
    pairs = labelled_pairs(lambda merit, tokens: merit, count=40)
    once, often = (assess_reward_model(pairs * times, {}).accuracy for times in (1, 10))
    assert vars(often) == pytest.approx(vars(once))


def test_accuracy_counts_pairs_and_mistakes_come_most_confident_first():
    margins = [(7, 1.0), (7, -0.5), (7, -4.0), (2, 2.0), (2, math.nan)]
    found = assess_reward_model([ScoredPair(group, "p", "a", "b", m, 0.0, 1, 1) for group, m in margins], {})
    assert (found.accuracy.value, found.pairs, found.prompts, found.unscored) == (0.5, 4, 2, 1)
    assert [pair.chosen_score for pair in found.mistakes] == [-4.0, -0.5]


def test_no_scored_pairs_is_an_error_that_says_so():
    with pytest.raises(UserError, match="nothing to assess"):
        assess_reward_model([], {})
