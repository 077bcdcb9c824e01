import json

import pytest

from rlhf.data import inspect, load
from rlhf.errors import UserError

RATINGS = {"Sky?": {"Blue": 9, "Grey": 7, "Red": 0}, "Sea?": {"Wet": 8, "Salty": 8}, "Sun?": {"Cold": 2, "Dark": 1}}
LAYOUTS = {
    "rows": [{"prompt": q, "response": a, "score": n} for q, rated in RATINGS.items() for a, n in rated.items()],
    "ranks": [{"prompt": q, "response": a, "rank": 10 - n} for q, rated in RATINGS.items() for a, n in rated.items()],
    "lists": [{"prompt": q, "responses": [*rated], "scores": [*rated.values()]} for q, rated in RATINGS.items()],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_only_the_best_answers_are_imitated_ties_included_and_none_rated_low(load_rows, layout):
    data = load_rows(*LAYOUTS[layout])
    assert [demo.reply for demo in data.demonstrations()] == ["Blue", "Wet", "Salty"]
    dropped = {"not the best answer": 3, "rated in the lower half of the scale": 1}
    assert data.as_demonstrations().dropped == dropped
    assert inspect(data, None, 0).best == {"kept": 3, **dropped}
    assert len(data.examples) == 4


@pytest.mark.parametrize("layout", ["rows", "lists"])
def test_min_score_says_which_answers_are_imitated(load_rows, layout):
    data = load_rows(*LAYOUTS[layout], min_score="2").as_demonstrations()
    assert [demo.reply for demo in data.demonstrations()] == ["Blue", "Grey", "Wet", "Salty", "Cold"]
    assert data.dropped == {"rated below min_score": 2}


def test_a_mapped_rating_is_heeded_though_no_prompt_has_two_answers(load_rows):
    data = load_rows(*({"prompt": f"Q{n}", "response": f"A{n}", "stars": n} for n in (1, 4, 5)), score="stars")
    assert [demo.reply for demo in data.demonstrations()] == ["A4", "A5"]


@pytest.mark.parametrize("count", [500, 2000])
def test_pairs_grow_in_proportion_to_the_answers_and_leave_none_out(load_rows, count):
    data = load_rows(*({"prompt": "Count.", "response": str(n), "score": n} for n in range(count)))
    assert len(data.examples) < 8 * count
    assert all(int(pair.chosen) > int(pair.rejected) for pair in data.examples)
    assert len({side for pair in data.examples for side in (pair.chosen, pair.rejected)}) == count
    assert sum(len(comparison.answers) for comparison in data.comparisons()) < 1.5 * count


def rated(*prompts, by="rating"):
    return [{"prompt": f"Q{at}", "response": f"A{n}", by: n} for at, numbers in enumerate(prompts) for n in numbers]


@pytest.mark.parametrize(
    "prompts", [[(9, 2), (8, 2), (99, 1)], [(9, 2), (3, 1), (8, -99)], [(1, 2), (2, 1)], [(1,), (1,)], [(1, 1)]]
)
def test_ratings_that_do_not_show_their_scale_need_min_score(load_rows, prompts):
    with pytest.raises(UserError, match="min_score=NUMBER"):
        load_rows(*rated(*prompts)).demonstrations()
    assert load_rows(*rated(*prompts), min_score="1").demonstrations()


def test_a_doubtful_scale_does_not_stop_pairs_and_ranks_have_none(load_rows):
    assert load_rows(*rated((1, 2))).comparisons()[0].answers == ("A2", "A1")
    for rows in (rated((1, 2), by="rank"), rated((0, 1))):
        assert [demo.reply for demo in load_rows(*rows).demonstrations()] == ["A1"]


def test_files_on_different_scales_are_refused(tmp_path):
    rows = rated((5, 1), (90, 10), (4, 1))
    for at, name in enumerate("abc"):
        (tmp_path / f"{name}.json").write_text(json.dumps(rows[2 * at : 2 * at + 2]))
    with pytest.raises(UserError, match=r"a\.json from 1 to 5.*min_score=NUMBER"):
        load([tmp_path / "a.json", tmp_path / "b.json"]).demonstrations()
    assert len(load([tmp_path / "a.json", tmp_path / "c.json"]).demonstrations()) == 2


def test_a_rare_low_rating_is_no_stray(load_rows):
    assert [demo.reply for demo in load_rows(*rated((5, 4), (4, 1))).demonstrations()] == ["A5", "A4"]
