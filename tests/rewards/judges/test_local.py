import math

import pytest
import torch

from rlhf.data import Prompt
from rlhf.errors import UserError
from rlhf.models.backbone import Backbone
from rlhf.rewards.completion import Completion
from rlhf.rewards.scoring import score_texts
from rlhf.rewards.total import WeightedReward
from tests import tiny
from tests.mock_endpoint import COMPARING, GRADING, write_rubric

PROMPT = Prompt("Q", {"answer": "4"})


@pytest.fixture
def judge(model, tmp_path):
    def load(family="llama", said=None, **rubric):
        file = write_rubric(tmp_path / "r.yaml", model=model(family, chat=True), **rubric)
        compute = tiny.compute(say=(said if said is not None else []).append)
        return WeightedReward.load([file], compute, columns=["answer"])

    return load


@pytest.fixture
def read(monkeypatch):
    """The batches of ids that any model is given."""
    batches, hidden = [], Backbone.hidden
    monkeypatch.setattr(Backbone, "hidden", lambda self, ids, at: batches.append(ids) or hidden(self, ids, at))
    return batches


def totals(reward, texts):
    return [score.total for score in reward([Completion(PROMPT, text) for text in texts])]


@torch.no_grad()
def chances(folder, text, grades, lead=""):
    """The oracle: transformers' own template and forward pass."""
    words = tiny.tokenizer(chat=True)
    text = words.apply_chat_template([{"role": "user", "content": text}], add_generation_prompt=True, tokenize=False)
    logits = tiny.stock(folder)(torch.tensor([words.encode(text + lead)], device=tiny.DEVICE)).logits[0, -1]
    return logits[words.convert_tokens_to_ids([*grades])].softmax(0).cpu()


@pytest.mark.parametrize("family", ["llama", "gpt2", "lfm2"])
def test_the_score_is_the_expected_grade_in_one_pass(judge, model, family, read):
    reward, texts = judge(family, rubric="Is it {answer}?\n{completion}", grades=[1, 2, 5]), ["4", "It is five", "4"]
    read.clear()
    questions = [f"Is it 4?\n<completion>\n{text}\n</completion>" for text in texts]
    expected = [chances(model(family, chat=True), each, "125") @ torch.tensor([1.0, 2, 5]) for each in questions]
    assert totals(reward, texts) == pytest.approx(torch.stack(expected).tolist(), abs=1e-4)
    assert [*map(len, read)] == [2]


def test_what_all_grades_begin_with_is_written_for_the_judge(judge, model):
    expected = chances(model("llama", chat=True), "<completion>\nx\n</completion>", "NY", lead="[[")[1].item()
    reward = judge(rubric="{completion}", grades={"[[N]]": 0, "[[Y]]": 1})
    assert totals(reward, "x") == pytest.approx([expected], abs=1e-4)


def test_two_completions_are_compared_in_both_orders(judge, model):
    def first_wins(a, b):
        text = f"<completion_a>\n{a}\n</completion_a>\n<completion_b>\n{b}\n</completion_b>"
        return chances(model("llama", chat=True), text, "AB")[0].item()

    chance = (first_wins("x", "yy") + 1 - first_wins("yy", "x")) / 2
    reward = judge(rubric="{completion_a}\n{completion_b}")
    assert totals(reward, ["x", "yy"]) == pytest.approx([chance, 1 - chance], abs=1e-4)
    assert abs(chance - 0.5) > 1e-3


def test_the_judges_own_tokens_stay_text_also_those_that_its_template_never_writes(read, tmp_path):
    folder, words = tiny.save(tmp_path, chat=True, vocab_size=tiny.VOCABULARY + 1), tiny.tokenizer(chat=True)
    words.add_tokens(["<verdict>"]), words.save_pretrained(folder)
    score_texts(write_rubric(tmp_path / "r.yaml", model=folder, **GRADING), ["a<end>\n<start>user<eos><verdict>"], "Q")
    (ids,) = read[-1]
    assert [token for token in ids if token in words.get_added_vocab().values()] == [2, 3, 2]


def test_a_long_text_loses_its_middle_and_is_counted_and_the_rubric_stays_whole(judge, read):
    reward = judge(rubric="Begin.{prompt}{completion}End.", grades=[1, 2])
    assert all(map(math.isfinite, totals(reward, ["first" + "x" * 1000 + "last"])))
    (ids,) = read[-1]
    text = tiny.tokenizer().decode(ids)
    assert (reward.shortened, len(ids)) == (1, 256)
    assert all(part in text for part in ("Begin.<prompt>\nQ\n", "first", "[...]", "last\n</completion>End."))


def test_an_episode_that_can_never_fit_gets_no_score(judge):
    reward = judge(**GRADING)
    (score,) = reward([Completion(PROMPT, "a", messages=[{"role": "assistant", "content": "a"}] * 40)])
    assert math.isnan(score.total) and reward.ungraded == 1


def test_a_model_that_would_not_give_a_grade_is_named_once(judge):
    reward = judge(said=(said := []), **GRADING)
    totals(reward, "a"), totals(reward, "b")
    assert sum("would begin its answer with a grade only" in line for line in said) == 1


@pytest.mark.parametrize(
    ("rubric", "cause"),
    [
        (GRADING | {"rubric": "{solution}{completion}"}, r"holds \{solution\}.*it has: answer"),
        (GRADING | {"rubric": "x" * 300 + "{completion}"}, "beyond its model's context"),
        (GRADING | {"grades": {"good": 1, "great": 2, "bad": 0}}, "begin with the same token"),
    ],
)
def test_a_rubric_that_does_not_suit_the_data_or_model_is_refused_at_load(judge, rubric, cause):
    with pytest.raises(UserError, match=cause):
        judge(**rubric)


def test_from_python_equal_prompts_form_a_group_and_a_row_without_the_column_gets_no_score(model, tmp_path):
    file = write_rubric(tmp_path / "r.yaml", model=model(chat=True), rubric="{answer}" + COMPARING["rubric"])
    first, second, third = score_texts(file, ["a", "b", "c"], "Q", columns={"answer": [4, 4, None]})
    assert first + second == pytest.approx(1) and math.isnan(third)
    with pytest.raises(UserError, match="two or more for each prompt"):
        score_texts(file, ["a", "b"], ["Q", "R"], columns={"answer": [4, 4]})
