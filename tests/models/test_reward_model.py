import pytest
import torch
from transformers import AutoModelForSequenceClassification

from rlhf.errors import UserError
from rlhf.models import RewardModel
from tests import tiny

SEQUENCES = [each.ids for each in tiny.transcripts()]
FAMILIES = ["llama", "gpt2", "bloom", "bert", "distilbert"]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_score_is_the_same_alone_in_a_batch_and_in_transformers(model, family):
    folder = model(family, labels=["score"])
    reward_model, stock = (
        RewardModel.load(folder, tiny.compute()),
        AutoModelForSequenceClassification.from_pretrained(folder),
    )
    together = reward_model.logits(SEQUENCES)
    torch.testing.assert_close(
        together, torch.cat([reward_model.logits([ids]) for ids in SEQUENCES]), atol=1e-4, rtol=1e-4
    )
    expected = torch.cat([stock(torch.tensor([ids])).logits for ids in SEQUENCES])
    torch.testing.assert_close(together, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_editing_the_last_token_changes_the_score(model, family):
    first, second = RewardModel.load(model(family, labels=["score"]), tiny.compute()).logits([(9, 8, 7), (9, 8, 6)])
    assert abs(first - second) > 1e-3


@pytest.mark.parametrize("family", ["llama", "gpt2", "bert"])
def test_a_missing_head_is_an_error_and_never_a_random_one(model, family):
    with pytest.raises(UserError, match="not a reward model"):
        RewardModel.load(model(family), tiny.compute())


@pytest.mark.parametrize("family", ["bert", "mpnet", "llama"])
def test_a_model_in_bf16_still_scores_in_fp32(model, family):
    scores = RewardModel.load(model(family, labels=["score"]), tiny.compute(precision="bf16")).logits(SEQUENCES)
    assert not torch.equal(scores, scores.bfloat16().float())
