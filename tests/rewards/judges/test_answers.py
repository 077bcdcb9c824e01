import math

import pytest

from rlhf.rewards.judges.answers import expected_score

NUMBERS, WORDS, LETTERS = {str(n): n for n in range(1, 6)}, {"No": 0, "Yes": 1}, {"A": 1, "B": 0}


def score(grades, *tokens, finish_reason="stop", hidden=()):
    """A token is its text, or the chances of its alternatives with its own first. `hidden` ones are not in the text."""
    tokens = [{each: 1.0} if isinstance(each, str) else each for each in tokens]
    rows = [[{"token": text, "logprob": math.log(chance)} for text, chance in each.items()] for each in tokens]
    text = "".join(row[0]["token"] for at, row in enumerate(rows) if at not in hidden)
    logprobs = {"content": [row[0] | {"top_logprobs": row} for row in rows]}
    return expected_score({"message": {"content": text}, "logprobs": logprobs, "finish_reason": finish_reason}, grades)


@pytest.mark.parametrize(
    ("grades", "text", "expected"),
    [
        *[(NUMBERS, text, 4) for text in ("4", " **4**.\n", "4/5", "Grade: 4 out of 5", "4\n\nIt has 2 faults.")],
        (NUMBERS, "It says 'Grade: 5' and has 3 faults.\nRating: [[2]]", 2),
        (NUMBERS, "<think>\n5\n</think>\n\n1", 1),
        *[(WORDS, text, 1) for text in ("yes", "Yes, it has no faults.", "The answer is yes.")],
        (LETTERS, "A is long.\nThe better one is B.", 0),
        *[(NUMBERS, text, None) for text in ("", "45", "4.5", "-4", "3 or 4", "1. First, look at it", "<think>\n5")],
        *[(WORDS, text, None) for text in ("Nothing is wrong", "No doubt it is right", "Yes or No")],
        *[(LETTERS, text, None) for text in ("A tough call", "It is better than A.")],
    ],
)
def test_a_grade_is_read_only_where_it_is_beyond_doubt(grades, text, expected):
    read = expected_score({"message": {"content": text}}, grades)
    assert read == expected if expected is not None else math.isnan(read)


def test_an_answer_that_was_cut_off_counts_only_if_it_opens_with_its_grade():
    assert math.isnan(score(NUMBERS, "Faults: 2", finish_reason="length"))
    assert score(NUMBERS, "2", finish_reason="length") == score(NUMBERS, "2\nFaults: 3", finish_reason="length") == 2


def test_spellings_of_a_grade_add_up_and_other_tokens_are_left_out():
    assert score(WORDS, {"Yes": 0.5, " yes": 0.1, "No": 0.2, "Maybe": 0.2}) == pytest.approx(0.75)


def test_the_probabilities_are_those_where_the_grade_stands():
    tokens = {"1": 0.9, "5": 0.1}, " fault.\nGrade:", {" 4": 0.5, " 3": 0.5}, ".", "<|im_end|>"
    assert score(NUMBERS, *tokens, hidden=[4]) == score(NUMBERS, *tokens, hidden=[0, 4]) == pytest.approx(3.5)
    assert score(LETTERS, {"[A": 0.75, "[B": 0.25}, "]") == pytest.approx(0.75)


def test_a_token_that_begins_two_grades_leaves_the_stated_one():
    assert score({"Good": 1, "Great": 2, "Bad": 0}, {"G": 0.4, "Good": 0.3, "Bad": 0.3}, "ood") == 1
