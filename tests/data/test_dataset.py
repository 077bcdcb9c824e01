import pytest

from rlhf.data import Pair, load, prompt_hash
from rlhf.data.examples import MAX_ANSWERS
from rlhf.errors import UserError


def pair(prompt, chosen, rejected, **more):
    return {"prompt": prompt, "chosen": chosen, "rejected": rejected, **more}


def test_pairs_of_one_prompt_share_their_answers(load_rows):
    data = load_rows(pair("p", "a", "b", margin=2), pair("q", "a", "b"), pair("p", "a", "c"), pair("p", "b", "a"))
    first, second = data.comparisons()
    assert (first.answers, first.pairs) == (("a", "b", "c"), (Pair(0, 1, 2.0), Pair(0, 2), Pair(1, 0)))
    assert second.prompt.content == "q"
    assert [prompt.content for prompt in data.prompts()] == ["p", "q"]
    assert [(d.prompt.content, d.reply) for d in data.demonstrations()] == [("p", "a"), ("q", "a"), ("p", "b")]


def test_pairs_without_a_prompt_stay_apart(load_rows):
    data = load_rows(*({"chosen": f"Film {n} is good", "rejected": "Film bad"} for n in range(5)))
    assert [len(comparison.pairs) for comparison in data.comparisons()] == [1] * 5


def test_an_implicit_prompt_ends_at_a_word(load_rows):
    data = load_rows({"chosen": "The sky is blue", "rejected": "The sky is black"})
    assert [prompt.content for prompt in data.prompts()] == ["The sky is"]


def test_a_very_common_prompt_gives_bounded_comparisons_and_loses_no_pair(load_rows):
    rows = [pair("p", f"good {n}", f"bad {n // 2}") for n in range(200)]
    comparisons = load_rows(*rows).comparisons()
    assert max(len(comparison.answers) for comparison in comparisons) <= MAX_ANSWERS
    assert [pair("p", c.answers[p.chosen], c.answers[p.rejected]) for c in comparisons for p in c.pairs] == rows


def test_a_conversation_prompts_for_its_last_reply(load_rows, chat):
    (prompt,) = load_rows({"messages": chat("a", "b", "c", "d")}).prompts()
    assert prompt.content == chat("a", "b", "c")


def test_the_wrong_kind_names_the_columns_found_and_expected(load_rows):
    data = load_rows({"question": "p", "response_j": "a", "response_k": "b"})
    with pytest.raises(UserError, match=r"question, response_j, response_k.*chosen and rejected"):
        data.comparisons()
    with pytest.raises(UserError, match="holds prompts, not demonstrations"):
        data.demonstrations()


def test_the_fingerprint_follows_the_content_and_not_the_file(load_rows, tmp_path):
    (tmp_path / "other.csv").write_text("Rejected;Chosen;Prompt\nb;a;p\n")
    fingerprint = load_rows(pair("p", "a", "b")).fingerprint
    assert load(str(tmp_path / "other.csv")).fingerprint == fingerprint
    for changed in (pair("p", "b", "a"), pair("p", "a", "b", margin=1), pair("p", "a", "b", truth="x")):
        assert load_rows(changed).fingerprint != fingerprint


SKY = {"role": "user", "content": "Sky?"}
BLUE = {"role": "assistant", "content": "Blue", "weight": 1, "thinking": "Hm", "loss": True, "mood": "calm"}
STORED = {
    ("e01a8677be39d328", 273350764465686233): [{"prompt": "Sky?", "Answer Key": "blue", "label": "7"}],
    ("c31c6343df4d65e8", 9424017823261525647): [
        {"instruction": "Name it.", "input": "The sky", "output": "Blue", "label": True}
    ],
    ("08e9dcd259cbcf19", 273350764465686233): [{"messages": [SKY, BLUE], "tools": [{"name": "look"}]}],
    ("984c2e498870048e", 7118722536928530981): [
        {
            "system": "Be brief.",
            "question": "Sky?",
            "chosen": "Blue",
            "rejected": "Red",
            "margin": 2,
            "label": 1,
            "id": 3,
        }
    ],
    ("8dfb0d4978dd6bc6", 273350764465686233): [
        {"prompt": "Sky?", "response": str(n), "rating": n % 5} for n in range(64)
    ],
}


@pytest.mark.parametrize("stored", STORED)
def test_the_hashes_that_stored_runs_hold_never_change(load_rows, stored):
    data = load_rows(*STORED[stored])
    assert (data.fingerprint, prompt_hash(data.prompts()[0])) == stored
