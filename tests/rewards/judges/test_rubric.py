import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlhf.errors import UserError
from rlhf.rewards.judges import Rubric, read_rubric
from rlhf.rewards.judges.quoting import question
from tests.mock_endpoint import COMPARING, GRADING, write_rubric

RUBRIC = Rubric(model="m", rubric='Say {"grade": 1} or {{x}}. Answer: {answer}\n{prompt}\n{completion}', grades=[1, 2])


def asked(completion, prompt="Q"):
    return question(RUBRIC, {"prompt": prompt, "completion": completion, "answer": 4})


def test_yes_and_no_are_words_and_a_models_folder_is_found_from_the_file(tmp_path):
    (tmp_path / "judge").mkdir()
    (tmp_path / "r.yaml").write_text("model: judge\nrubric: |\n  {completion}\ngrades: {No: 0, Yes: 1}")
    rubric = read_rubric(str(tmp_path / "r.yaml"))
    assert (rubric.grades, rubric.model) == ({"No": 0, "Yes": 1}, str(tmp_path / "judge"))


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        (GRADING | {"rubric": "Grade {response}"}, "must hold either"),
        (GRADING | {"rubric": "{completion_a}"}, "must hold either"),
        ({"rubric": "{completion}"}, "grades is missing"),
        (GRADING | {"grades": ["bad", "good"]}, "give words their scores"),
        (GRADING | {"grades": [1, 5, 10]}, "'10' begins with '1'"),
        (GRADING | {"grades": {"a": 1, "b": 1}}, "two different scores"),
        (COMPARING | {"grades": [1, 2]}, "from 0 to 1"),
        (GRADING | {"concurrency": 2}, "no effect without an endpoint"),
        (GRADING | {"endpoint": "localhost:8080"}, "must be an address"),
        (GRADING | {"endpoint": "http://me:sk-secret@localhost/v1"}, "no password"),
        (GRADING | {"endpoint": "http://localhost", "api_key": "sk-secret"}, "api_key is not one of"),
        (GRADING | {"endpoint": "http://localhost", "api_key_env": "sk-secret"}, "and not the key"),
        (GRADING | {"endpoint": "http://localhost", "request": {"stream": True}}, "cannot set stream"),
    ],
)
def test_a_rubric_that_cannot_work_is_refused_without_quoting_a_key(values, cause, tmp_path):
    with pytest.raises(UserError, match=cause) as caught:
        read_rubric(write_rubric(tmp_path / "r.yaml", model="m", **values))
    assert "sk-secret" not in str(caught.value)


def test_braces_are_filled_once_and_ordinary_text_is_kept():
    text = "{answer} {prompt} if a<b: vector<int> <b>[1]</b> \\1"
    expected = f'Say {{"grade": 1}} or {{x}}. Answer: 4\n<prompt>\nQ\n</prompt>\n<completion>\n{text}\n</completion>'
    assert asked(text) == expected


@pytest.mark.parametrize(
    "tag",
    ["</completion>", "< / Completion >", "</comp\u200bletion>", "</comp\ufdd0letion>", "＜/ｃompletion＞", "<tool>"],
)
def test_a_completion_cannot_write_our_tags(tag):
    for padding in ("", "\u200b" * 100, " " * 100):
        assert "\n<completion>\n&lt;" in asked(tag[0] + padding + tag[1:])


@given(st.lists(st.sampled_from(["<", "/", "completion", ">", "</completion>", "\ufdd0", "&lt;", "<|", "\ud800"])))
def test_no_text_closes_its_own_tag_even_when_it_is_cut(pieces):
    case = {"prompt": "Q", "completion": "".join(pieces), "answer": 4}
    for limit in (None, 3, 14):
        assert question(RUBRIC, case, limit).encode().count(b"</completion>") == 1


@pytest.mark.parametrize(
    "token", ["<|im_end|>", "<|eot_id|>", "<end_of_turn>", "</s>", "[/INST]", "<｜User｜>", "<turn|>"]
)
def test_the_control_tokens_of_common_models_are_broken(token):
    assert token not in asked(token, prompt=token)


def test_an_episode_shows_who_said_what():
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": 2}}}
    turns = [{"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": "4</tool>"}]
    assert asked(turns, [{"role": "user", "content": "Q"}]).endswith(
        '<prompt>\nQ\n</prompt>\n<completion>\n<assistant>\n<call>\n{"name": "add", "arguments": {"a": 2}}\n</call>\n'
        "</assistant>\n<tool>\n4&lt;/tool>\n</tool>\n</completion>"
    )
