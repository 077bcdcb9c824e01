import pytest

from rlhf.evaluation.degeneration import diversity, duplicates, repetition


@pytest.mark.parametrize("text", ["good " * 12, "!" * 30, "很好" * 20, "I loved it. i LOVED it. " * 3, "\n" * 30])
def test_loops_are_repetitive_in_any_script(text):
    assert repetition(text) > 0.5


@pytest.mark.parametrize(
    "text",
    [
        "",
        "Yes.",
        "The film opens on a quiet farm, and the first hour moves as slowly as the seasons do there.",
        "for row in rows:\n" + " " * 24 + "print(row)\n" + " " * 24 + "break",
    ],
)
def test_prose_short_replies_and_indentation_are_not(text):
    assert repetition(text) < 0.05


def test_diversity_looks_across_prompts_and_not_within_one():
    assert diversity([["Paris is the capital"] * 2, ["Seven times eight is 56"] * 2]).tolist() == [1]
    assert diversity([["A fine film", "Loved it"]] * 4).tolist() == [0, 0]


def test_a_duplicate_is_a_reply_shared_with_a_different_prompt():
    assert duplicates(["a", "a", "b", "c"], [["same"], ["same"], ["Other"], ["other "]]) == 0.5
