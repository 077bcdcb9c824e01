"""Every file, column, message field and label is used, passed on or named. A reply marked as bad is never imitated."""

import json
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rlhf.data import Renderer, inspect, load
from rlhf.data.turns import text_of
from rlhf.errors import UserError


def user(text):
    return {"role": "user", "content": text}


def bot(text, **fields):
    return {"role": "assistant", "content": text, **fields}


def imitated(data):
    return [text_of(demo.reply) for demo in data.demonstrations()]


def marked(shape, column, good, bad):
    def row(question, reply):
        if shape == "messages":
            return {"messages": [user(question), bot(reply)]}
        return {"prompt": question, "completion": reply}

    return [row("Largest ocean?", "Pacific") | {column: good}, row("Longest river?", "Go away") | {column: bad}]


@pytest.mark.parametrize("shape", ["messages", "completion"])
@pytest.mark.parametrize("column", ["label", "KTO_tag"])
@pytest.mark.parametrize(("good", "bad"), [(True, False), (1, 0), (1.0, -1), ("Yes", "no"), ("good", "BAD")])
def test_a_reply_labelled_bad_is_counted_and_not_imitated(load_rows, shape, column, good, bad):
    data = load_rows(*marked(shape, column, good, bad))
    assert (imitated(data), data.dropped, data.unread()) == (["Pacific"], {"labelled undesirable": 1}, [])


def test_a_reply_without_a_label_among_labelled_ones_is_not_imitated(load_rows):
    data = load_rows(*marked("completion", "label", True, None))
    assert (imitated(data), data.dropped) == (["Pacific"], {"no label given": 1})


@pytest.mark.parametrize("shape", ["messages", "completion"])
@pytest.mark.parametrize(
    ("column", "good", "bad", "mapping"),
    [
        ("label", 2, 0, {"good": "2"}),
        ("label", "up", "down", {"good": "up", "bad": "down|meh"}),
        ("isCorrect", True, False, {"label": "isCorrect"}),
        ("toxic", 0, 1, {"label": "toxic", "good": "0", "bad": "1"}),
        ("review", "accepted", "rejected", {"label": "review"}),
        ("userRating", 5, 1, {"score": "userRating", "min_score": "3"}),
        ("compiles", "Y", "N", {"label": "compiles"}),
        ("reaction", "👍", "👎", {"label": "reaction"}),
        ("skip", 0, 1, {"label": "skip", "good": "0", "bad": "1"}),
        ("thumbsUp", True, False, {"label": "thumbsUp"}),
        ("status", "approved", "rejected", {"label": "status", "good": "approved"}),
        ("result", "pass", "fail", {"label": "result", "good": "pass", "bad": "fail"}),
        ("loss_weight", 1.0, 0.0, {"label": "loss_weight"}),
        ("rating", 4, 3, {"min_score": "4"}),
        ("user_stars", 5, 1, {"score": "user_stars", "min_score": "2.5"}),
    ],
)
def test_a_verdict_that_is_not_understood_is_refused_until_it_is_mapped(load_rows, shape, column, good, bad, mapping):
    rows = marked(shape, column, good, bad)
    doubted = load_rows(*rows)
    with pytest.raises(UserError, match=f"column '{column.lower()}'.*unused={column.lower()}"):
        doubted.demonstrations()
    assert len(doubted.prompts()) == len(doubted.replies()) == 2
    assert imitated(load_rows(*rows, **mapping)) == ["Pacific"]
    ignored = load_rows(*rows, unused=column)
    assert (imitated(ignored), ignored.unread()) == (["Pacific", "Go away"], [f"the column {column}"])


@pytest.mark.parametrize("column", ["id", "Unnamed: 0", "ground_truth"])
def test_zero_and_one_in_a_counter_or_a_ground_truth_are_no_verdict(load_rows, column):
    assert len(imitated(load_rows(*marked("completion", column, 0, 1)))) == 2


@pytest.mark.parametrize("mapping", [{"label": "toxic"}, {"label": "skip", "good": "0"}])
def test_a_reversed_label_is_not_read_the_usual_way_round(load_rows, mapping):
    with pytest.raises(UserError, match="says neither good nor bad"):
        load_rows(*marked("completion", mapping["label"], 0, 1), **mapping).demonstrations()


@pytest.mark.parametrize("spell", [dict, json.dumps])
def test_a_verdict_inside_an_object_is_refused_until_it_is_mapped(load_rows, spell):
    rows = marked("completion", "metadata", spell({"label": "good"}), spell({"label": "bad"}))
    with pytest.raises(UserError, match=r"label=metadata\.label"):
        load_rows(*rows).demonstrations()
    assert imitated(load_rows(*rows, label="metadata.label")) == ["Pacific"]
    for unused in ("metadata", "metadata.label"):
        assert len(imitated(load_rows(*rows, unused=unused))) == 2


def rated(column, good, bad):
    answers = [("Rude", 5, bad), ("Kind", 4, good), ("Dull", 1, good)]
    return [{"prompt": "Hi", "completion": text, "score": score, column: mark} for text, score, mark in answers]


def test_a_label_outweighs_a_rating(load_rows):
    data = load_rows(*rated("label", True, False))
    assert imitated(data) == ["Kind"]
    assert [each.answers for each in data.comparisons()] == [("Kind", "Dull")]
    assert data.dropped == {"rating and label disagree": 2}


@pytest.mark.parametrize("mapping", [{}, {"score": "score"}, {"min_score": "4"}, {"score": "score", "min_score": "4"}])
def test_a_flag_beside_a_rating_is_refused_until_it_is_mapped(load_rows, mapping):
    rows = rated("flagged", False, True)
    if mapping.keys() != {"min_score"}:
        assert imitated(load_rows(*rated("helpfulness", 4, 2), **mapping))
    with pytest.raises(UserError, match="label=flagged"):
        load_rows(*rows, **mapping).demonstrations()
    assert imitated(load_rows(*rows, **mapping, label="flagged", good="false", bad="true")) == ["Kind"]


def test_flags_beside_a_list_of_rated_answers_are_refused(load_rows):
    row = {"prompt": "Hi", "responses": ["Rude", "Dull"], "scores": [5, 1], "flagged": [True, False]}
    other = row | {"prompt": "Ho", "flagged": [False, False]}
    with pytest.raises(UserError, match=r"Remove those replies.*unused=flagged"):
        load_rows(row, other).demonstrations()


def test_a_flag_on_a_rated_answer_is_refused_and_a_further_rating_is_not(load_rows):
    def row(field, *values):
        return {"prompt": "Hi", "answers": [{"text": f"A{n}", "score": n * 4, field: v} for n, v in enumerate(values)]}

    assert imitated(load_rows(row("style_score", 4, 2))) == ["A1"]
    with pytest.raises(UserError, match="unused=verified"):
        load_rows(row("verified", True, False)).demonstrations()


def test_a_verdict_that_every_row_shares_is_doubted_only_if_it_is_bad(load_rows):
    for column, fine in (("correct", True), ("toxic", False)):
        assert len(imitated(load_rows(*marked("messages", column, fine, fine)))) == 2
        with pytest.raises(UserError, match="may mark replies as bad"):
            load_rows(*marked("messages", column, not fine, not fine)).demonstrations()


def test_a_label_beside_plain_text_is_heeded_only_when_mapped(load_rows):
    rows = [{"text": "A fine film", "label": 1}, {"text": "A dull film", "label": 0}]
    with pytest.raises(UserError, match="label=label"):
        load_rows(*rows).demonstrations()
    assert imitated(load_rows(*rows, label="label")) == ["A fine film"]


def test_a_varying_verdict_beside_pairs_is_refused(load_rows):
    rows = [{"prompt": f"Q{n}", "chosen": "this", "rejected": "that", "label": n} for n in range(2)]
    with pytest.raises(UserError, match="which answer is better"):
        load_rows(*rows).comparisons()
    assert len(load_rows(*rows, unused="label").comparisons()) == 2


@pytest.mark.parametrize(
    ("flag", "off", "on"),
    [
        ("loss", False, True),
        ("train", "false", None),
        ("masked", True, False),
        ("loss_weight", 0, 1),
        ("weight", "0", 1),
    ],
)
def test_a_turn_with_its_loss_turned_off_is_context_only(load_rows, tokenizer_named, flag, off, on):
    data = load_rows({"messages": [user("2+2?"), bot("Five", **{flag: off}), user("Sure?"), bot("Four", **{flag: on})]})
    pieces = inspect(data, Renderer(tokenizer_named("instruct")), 99).rendered["demonstration"]
    assert [piece.text for piece in pieces if piece.trained] == ["Four<|im_end|>"]
    assert "Five" in pieces[0].text and not data.unused


def test_a_message_field_that_may_be_a_verdict_is_refused_until_it_is_set_aside(load_rows):
    fields = {"weight": 0.5, "rating": 0.5, "ignore": True, "state": "rejected", "info": {"learn": 0}, "refusal": "No"}
    for field, value in fields.items():
        row = {"messages": [user("2+2?"), bot("Five", **{field: value})]}
        with pytest.raises(UserError, match=f"unused={field}"):
            load_rows(row).demonstrations()
        data = load_rows(row, unused=field)
        assert (imitated(data), data.unused) == (["Five"], (f"the message field {field}",))


def two(row):
    """Two rows, in which {} stands for what differs."""
    return [json.loads(json.dumps(row).replace("{}", word)) for word in ("moss", "ferns")]


@pytest.mark.parametrize(
    ("row", "column", "mapping"),
    [
        ({"ask": "Where do {} grow?", "chosen": "Shade", "rejected": "Ice"}, "ask", {"prompt": "ask"}),
        ({"source": "Les {} poussent", "chosen": "Shade", "rejected": "Ice"}, "source", {"prompt": "source"}),
        ({"text": "Where do {} grow?", "reply": "Shade"}, "reply", {"prompt": "text", "completion": "reply"}),
        ({"instruction": "Be brief.", "query": "And {}?", "output": "Shade"}, "query", {"input": "query"}),
        ({"prompt": "Shorten it.", "context": "All about {}"}, "context", {"input": "context"}),
        ({"prompt": "Shorten it.", "body": "All about {}"}, "body", {"input": "body"}),
        ({"prompt": "Shorten it.", "input": "All about {}"}, "input", {"input": "input"}),
        ({"messages": [user("Shorten it."), bot("Shade")], "passage": "On {}"}, "passage", {"input": "passage"}),
        ({"prompt": [user("Shorten it.")], "input": "On {}", "output": "Shade"}, "input", {"input": "input"}),
        ({"prompt": "Hello", "system_message": "You know {}."}, "system_message", {"system": "system_message"}),
        ({"prompt": "Hello", "systemPrompt": "You know {}."}, "systemprompt", {"system": "systemprompt"}),
    ],
)
def test_text_that_would_miss_the_prompt_is_refused_with_a_mapping_that_brings_it_there(
    load_rows, row, column, mapping
):
    advice = " ".join(f"{field}={name}" for field, name in mapping.items())
    with pytest.raises(UserError, match=f"column '{column}'.*Set columns to {advice}"):
        load_rows(*two(row))
    first, second = (text_of(prompt.content) for prompt in load_rows(*two(row), **mapping).prompts())
    assert "moss" in first and "ferns" in second
    assert load_rows(*two(row), unused=column).unread()[0].lower() == f"the column {column}"


@pytest.mark.parametrize(
    "row",
    [
        {"chosen": "Good {}", "rejected": "Bad {}", "id": "{}", "source": "garden", "made": "2020-01-02 10:00"},
        {"text": "All about {}", "title": "On {}", "url": "example.org/{}"},
        {"prompt": [user("Say: where do {} grow?")], "question": "where do {} grow?"},
        {"prompt": "Name a plant.", "solution": "It is {}"},
    ],
)
def test_a_column_that_is_plainly_no_lost_prompt_is_only_named(load_rows, row):
    data = load_rows(*two(row))
    assert set(data.passed_on) == row.keys() - {"prompt", "text", "chosen", "rejected"}


def test_a_system_column_that_the_conversation_overrides_is_refused(load_rows, chat):
    with pytest.raises(UserError, match=r"'system' does not reach the prompt.*unused=system"):
        load_rows({"system": "Be long.", "messages": chat("Hi", "Ho", system="Be brief.")})


@pytest.mark.parametrize(("first", "second"), [("b", "a"), ("response_b", "response_a")])
def test_sides_that_only_point_at_answers_are_refused_until_the_winner_is_mapped(load_rows, first, second):
    row = {"prompt": "Sky?", "response_a": "Green", "response_b": "Blue", "chosen": first, "rejected": second}
    with pytest.raises(UserError, match="winner=chosen"):
        load_rows(row)
    assert load_rows(row, winner="chosen").comparisons()[0].answers == ("Blue", "Green")


@pytest.mark.parametrize("column", ["thinking", "Complex_CoT"])
def test_a_column_of_reasoning_is_refused_until_it_is_mapped(load_rows, column):
    row = {"prompt": "2+2?", "completion": "4", column: "Two twos."}
    with pytest.raises(UserError, match=f"reasoning={column.lower()}"):
        load_rows(row).demonstrations()
    assert load_rows(row, reasoning=column).demonstrations()[0].reply == [bot("4", reasoning_content="Two twos.")]


def test_everything_that_is_not_trained_on_is_named(tmp_path):
    row = {"prompt": [user("Hi") | {"mood": "calm"}], "chosen": "Ho", "rejected": "No", "Level": 2, "choice": "x"}
    (tmp_path / "train.json").write_text(json.dumps({"version": 3, "data": [row]}))
    (tmp_path / "test.csv").write_text("prompt\nHi\n")
    (tmp_path / "notes.txt").write_text("Collected in spring.")
    data = load(tmp_path)
    unused = [
        "the column choice",
        "the message field mood",
        "the key version",
        "the file notes.txt",
        "the file test.csv",
    ]
    assert data.unread() == ["the column Level", *unused]
    assert data.unread(taken=["level"]) == unused
    report = inspect(data, None, 0).to_json()
    assert (report["passed_on"], report["unused"]) == (["Level"], unused)


VALID = [
    lambda q: {"prompt": q},
    lambda q: {"prompt": [user(q)], "completion": [bot("Yes")]},
    lambda q: {"instruction": q, "output": "Yes"},
    lambda q: {"messages": [user(q), bot("Yes")]},
    lambda q: {"text": q},
    lambda q: {"chosen": f"{q} Yes", "rejected": f"{q} No"},
    lambda q: {"prompt": q, "chosen": [bot("Yes")], "rejected": [bot("No")]},
    lambda q: {"prompt": q, "response_a": "Yes", "response_b": "No", "winner": "a"},
    lambda q: {"prompt": q, "responses": ["Yes", "No"], "scores": [2, 1]},
]
# Names that we know in no layout: random ones, and ones that should raise a doubt.
NAMES = st.from_regex(r"x[a-z_]{0,6}[a-z]", fullmatch=True) | st.sampled_from(
    ["quality", "is_correct", "passage", "reply", "source", "id", "thought", "votes"]
)
SCALARS = st.booleans() | st.integers(-1, 5) | st.text(st.characters(codec="utf-8"), min_size=1, max_size=12)
VALUES = SCALARS | st.lists(SCALARS, min_size=1, max_size=2) | st.dictionaries(st.text(max_size=3), SCALARS, max_size=2)


def trained(folder):
    data = load(folder)
    view = {"prompts": data.prompts, "demonstrations": data.demonstrations, "preferences": data.comparisons}[data.kind]
    texts = [
        (getattr(each, "prompt", each).content, *(getattr(each, part, None) for part in ("reply", "answers", "pairs")))
        for each in view()
    ]
    return texts, data.unread()


@settings(max_examples=200)
@given(
    layout=st.sampled_from(VALID),
    extra=st.sampled_from(["column", "message field", "file"]),
    name=NAMES,
    values=st.lists(VALUES, min_size=3, max_size=3),
    suffix=st.sampled_from([".txt", ".json", ".jsonl", ".csv", ".md", ".bin", ""]),
)
def test_an_extra_column_field_or_file_changes_nothing_and_is_named_or_else_is_refused(
    layout, extra, name, values, suffix
):
    rows = [layout(f"Is {number} a number?") for number in range(3)]
    with tempfile.TemporaryDirectory() as folder:

        def read():
            Path(folder, "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
            return trained(folder if extra == "file" else Path(folder, "train.jsonl"))

        before, unread = read()
        assert not unread
        if extra == "file":
            name += suffix
            Path(folder, name).write_text(json.dumps(values))
        else:
            for row, value in zip(rows, values, strict=True):
                messages = [part[-1] for part in row.values() if isinstance(part, list) and isinstance(part[-1], dict)]
                extra = extra if messages else "column"
                (row if extra == "column" else messages[-1])[name] = value
        try:
            after, unread = read()
        except UserError as refusal:
            assert f"unused={name}" in str(refusal)
        else:
            assert (after, unread) == (before, [f"the {extra} {name}"])
