import math

import pytest
import torch
from transformers import AutoModelForSequenceClassification

from rlhf.errors import UserError
from rlhf.rewards.scoring import score_texts
from tests import tiny

QUESTION, ANSWER = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yo"}


def test_texts_get_the_scores_that_transformers_gives(model):
    folder, texts = model("bert", labels=["Rude", "Kind"]), ["It is good", "It is bad"]
    with torch.no_grad():
        inputs = tiny.tokenizer()(texts, padding=True, return_tensors="pt")
        expected = AutoModelForSequenceClassification.from_pretrained(folder)(**inputs).logits.softmax(1)[:, 1].tolist()
    assert score_texts(folder, texts, label="kind") == pytest.approx(expected, abs=1e-5)
    assert score_texts(folder, [" good", " bad"], "It is", label="kind") == pytest.approx(expected, abs=1e-5)


def test_a_whole_conversation_scores_as_its_prompt_and_reply(model):
    folder = model(labels=["score"])
    whole = score_texts(folder, [[QUESTION, ANSWER]])
    assert whole == score_texts(folder, ["Yo"], [[QUESTION]]) != score_texts(folder, ["Yo"])


def test_a_function_gets_columns_and_none_becomes_nan():
    scores = score_texts(lambda answer: answer, ["a", "b"], columns={"answer": [2, None]})
    assert scores == pytest.approx([2, math.nan], nan_ok=True)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["text"], "must be a list"),
        ([[QUESTION, ANSWER]], r"completions\[0\] must be a string or a list of messages"),
        ([[[QUESTION]]], "from the assistant"),
        ([[[{"text": "Hi"}]]], "expected the role"),
        ([["a", "b"], ["p"]], "2 completions, and 1 values of prompts"),
    ],
)
def test_bad_input_is_refused_before_the_model_loads(arguments, cause):
    with pytest.raises(UserError, match=cause):
        score_texts("no/such-model", *arguments)
