import pytest

from rlhf.data import InMemory, load
from rlhf.errors import UserError

SUM = {"prompt": "0 + 7", "completion": "0 + 7 = 7"}
PAIR = {"prompt": "0 + 7", "chosen": "0 + 7 = 7", "rejected": "0 + 7 = 8"}


@pytest.mark.parametrize(
    ("row", "mapping"), [(SUM, {"completion": "completion"}), (PAIR, {"chosen": "chosen"}), (SUM, {"repeat": "keep"})]
)
def test_a_mapping_keeps_the_whole_reply(load_rows, row, mapping):
    data = load_rows(row, **mapping)
    assert (data.demonstrations()[0].reply, data.unread()) == ("0 + 7 = 7", [])


@pytest.mark.parametrize(
    "rows",
    [
        [("cat", "cats are animals")],
        [("It", "It's a pronoun")],
        [("I am here.", "I am here."), ("She runs.", "She runs."), ("He go.", "He goes.")],
    ],
)
def test_part_of_a_word_or_an_unchanged_text_is_no_repeat(load_rows, rows):
    data = load_rows(*({"prompt": prompt, "completion": reply} for prompt, reply in rows))
    assert [(demo.prompt.content, demo.reply) for demo in data.examples] == rows


def test_a_script_without_spaces_is_cut_anywhere(load_rows):
    assert load_rows({"prompt": "天气", "completion": "天气很好"}, repeat="cut").examples[0].reply == "很好"


def test_whole_texts_in_pairs_are_cut_and_reported(load_rows):
    data = load_rows(PAIR)
    assert data.comparisons()[0].answers == (" = 7", " = 8") and "repeat of the prompt" in data.unread()[0]


def test_lone_replies_are_neither_trained_nor_scored_until_the_user_decides(load_rows):
    for data in (load_rows(SUM), load([InMemory([SUM]), InMemory([PAIR])])):
        for replies in (data.demonstrations, data.replies):
            with pytest.raises(UserError, match=r"repeat=keep.*repeat=cut"):
                replies()
        assert data.prompts()[0].content == "0 + 7"
    assert load_rows(SUM, repeat="cut").replies()[0].reply == " = 7"
