from contextlib import nullcontext

import pytest

from rlhf.data import Renderer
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
    assert load_rows({"prompt": "天气", "completion": "天气很好"}).examples[0].reply == "很好"


@pytest.mark.parametrize("row", [SUM, PAIR])
def test_a_cut_is_reported_and_for_a_chat_models_demonstrations_must_be_asked_for(load_rows, tokenizer_named, row):
    def encode(data, format):
        renderer = Renderer(tokenizer_named("bytes"), format=format)
        if row is SUM:
            return renderer.encode_demonstrations(data.demonstrations(), 99).items
        return renderer.encode_comparisons(data.comparisons(), 99, purpose="policy").items

    guessed, asked = load_rows(row), load_rows(row, repeat="cut")
    for data in (guessed, asked):
        assert data.demonstrations()[0].reply == " = 7" and "repeat of the prompt" in data.unread()[0]
    assert encode(guessed, "raw") and encode(asked, "chat")
    with pytest.raises(UserError, match=r"repeat=keep.*repeat=cut") if row is SUM else nullcontext():
        encode(guessed, "chat")
