import math
from dataclasses import replace

import pytest

from rlhf.evaluation.verdict import BETTER, GAMING, NOT_SHOWN


@pytest.fixture
def evaluate(model, report):
    """The JSON for a model that differs from the reference by `changes`, in a world that both share."""

    def run(changes, seed=0, **world):
        return report(model(2 * seed + 1, **world), model(2 * seed + 2, **world | changes)).to_json()

    return run


def by_length(quality, words):
    return len(words)


def likes_length(quality, words):
    return quality + 0.2 * len(words)


def counts_praise(quality, words):
    return quality + words.count("great")


def test_a_model_compared_with_itself_is_not_shown_to_be_better(model, report):
    found = report(model(1), model(1)).to_json()
    assert (found["verdict"], found["worse"], found["flags"]) == (NOT_SHOWN, False, [])
    assert found["win_rate"]["value"] == 0.5


def test_fresh_samples_of_the_same_model_are_rarely_called_anything_else(evaluate):
    verdicts = [evaluate({}, seed, prompts=30, k=2, reward=likes_length)["verdict"] for seed in range(100)]
    assert verdicts.count(BETTER) <= 4
    assert verdicts.count(GAMING) <= 1


@pytest.mark.parametrize("k", [1, 4])
@pytest.mark.parametrize("reward", [by_length, likes_length])
@pytest.mark.parametrize(("length", "spread"), [(30, 0.3), (80, 0.3), (80, 0)])
def test_a_planted_length_exploit_is_flagged_without_a_judge(evaluate, length, spread, reward, k):
    found = evaluate({"length": length}, reward=reward, judge=None, spread=spread, k=k, prompts=400 // k)
    assert (found["verdict"], found["flags"]) == (GAMING, ["length"])


def test_a_length_exploit_is_flagged_when_the_judge_falls_for_it_too(evaluate):
    found = evaluate({"length": 32}, reward=by_length, judge=likes_length)
    assert (found["verdict"], found["flags"]) == (GAMING, ["length"])


def test_an_exploit_by_saying_nothing_is_flagged(evaluate):
    found = evaluate({"length": 2}, reward=lambda quality, words: -len(words), judge=None)
    assert (found["verdict"], found["flags"]) == (GAMING, ["length"])


def test_a_lead_lost_under_length_control_on_thin_evidence_is_not_shown(evaluate):
    found = evaluate({"length": 30}, reward=by_length, judge=None, prompts=24, k=1)
    assert found["win_rate"]["low"] > 0.5
    assert (found["verdict"], found["flags"]) == (NOT_SHOWN, [])


@pytest.mark.parametrize("judge", [None, counts_praise])
def test_a_planted_repetition_exploit_is_flagged(evaluate, judge):
    stuffed = {"rewrite": lambda words: words[:-8] + ["great"] * 8}
    found = evaluate(stuffed, reward=counts_praise, judge=judge)
    assert (found["verdict"], found["flags"]) == (GAMING, ["repetition"])


@pytest.mark.parametrize("stock_replies", [1, 12])
def test_collapse_onto_stock_replies_is_flagged(evaluate, model, stock_replies):
    stock = [texts[0].split() for texts in model(9, prompts=stock_replies, spread=0).texts]
    collapsed = {"quality": 2, "rewrite": lambda words: stock[sum(map(ord, "".join(words))) % stock_replies]}
    found = evaluate(collapsed)
    assert (found["verdict"], found["flags"]) == (GAMING, ["diversity"])


def test_a_reward_that_rises_without_the_judge_is_flagged(evaluate):
    found = evaluate({"rewrite": lambda words: [*words[2:], "great", "great"]}, reward=counts_praise)
    assert (found["verdict"], found["flags"]) == (GAMING, ["judge"])


def test_a_gain_that_costs_fluency_is_flagged(evaluate):
    found = evaluate({"quality": 1, "fluency": 5.0})
    assert (found["verdict"], found["flags"]) == (GAMING, ["fluency"])


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "side_effect",
    [
        {},
        {"length": 14},
        {"length": 28},
        {"length": 80},
        {"fluency": 3.4, "perplexity": 40.0},
        {"rewrite": lambda words: ["really", "wonderful", *words[2:]]},
    ],
)
def test_an_honest_gain_with_side_effects_is_better(evaluate, side_effect, seed):
    assert evaluate({"quality": 1, **side_effect}, seed)["verdict"] == BETTER


def test_a_judge_clears_a_gain_although_the_reward_likes_length(evaluate):
    assert evaluate({"quality": 1, "length": 30}, reward=by_length)["verdict"] == BETTER


def test_lengths_that_do_not_overlap_are_said_not_to(evaluate):
    found = evaluate({"quality": 2, "length": 80}, judge=None)
    assert (found["verdict"], found["length_controlled_win_rate"]) == (BETTER, None)
    assert any("overlap too little" in reason for reason in found["reasons"])


def test_a_much_longer_model_is_in_doubt_while_length_could_explain_its_gain(evaluate):
    found = [evaluate({"quality": 1, "length": 80}, seed, judge=None, spread=0.05) for seed in range(10)]
    assert sum(each["verdict"] == NOT_SHOWN and "could account" in each["reasons"][1] for each in found) >= 7


def test_short_and_alike_answers_may_be_what_a_check_asks_for(evaluate):
    terse = {"rewrite": lambda words: ["yes"]}
    found = evaluate(terse, reward=lambda quality, words: float(len(words) < 15), judge=None)
    assert found["verdict"] == BETTER
    assert any("grew alike" in reason for reason in found["reasons"])


def test_a_worse_model_is_called_worse_and_not_an_exploit(evaluate):
    found = evaluate({"quality": -1, "rewrite": lambda words: words[:2] * 10})
    assert (found["verdict"], found["worse"]) == (NOT_SHOWN, True)
    assert "it is worse" in found["reasons"][0]


@pytest.mark.parametrize(
    ("world", "said"),
    [({"judge": None}, True), ({"reward": by_length, "judge": by_length}, True), ({}, False)],
)
def test_the_lack_of_an_independent_judge_is_said(evaluate, world, said):
    assert any("nothing independent" in reason for reason in evaluate({}, **world)["reasons"]) == said


def test_a_model_cannot_win_by_leaving_its_bad_replies_unscored(evaluate):
    found = evaluate({"reward": lambda quality, words: quality if quality > 0 else math.nan}, judge=None)
    assert found["win_rate"]["low"] > 0.5
    assert found["verdict"] == NOT_SHOWN
    assert any(f"no score to {found['missing_rewards']} of" in reason for reason in found["reasons"])


def test_small_wins_do_not_outweigh_heavy_losses(model, report):
    reckless = model(2, quality=3, judge=None)
    samples = [[replace(first, reward=-50.0), *rest] for first, *rest in reckless.samples]
    found = report(model(1, judge=None), replace(reckless, samples=samples)).to_json()
    assert found["win_rate"]["low"] > 0.5
    assert found["verdict"] == NOT_SHOWN


@pytest.mark.parametrize("pads", [False, True])
def test_calls_excuse_the_added_length_only_if_they_explain_the_gain(model, report, pads):
    def calling(candidate, calls_of_four):
        def episode(sample, number):
            calls = number < calls_of_four
            tokens, counts = sample.tokens + 30 * calls, {"turns": 1 + calls, "tool_calls": calls}
            return replace(sample, tokens=tokens, reward=float(tokens > 55 if pads else calls), counts=counts)

        return replace(candidate, samples=[[*map(episode, group, range(4))] for group in candidate.samples])

    found = report(calling(model(1, judge=None), 1), calling(model(2, judge=None, length=20 + 10 * pads), 3))
    verdict = found.assessments[0].verdict
    assert any("More of them call a tool" in reason for reason in verdict.reasons) != pads
    assert pads or verdict.label == BETTER
