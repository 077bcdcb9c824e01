import pytest
import torch
from transformers.models.llama.modeling_llama import LlamaMLP

from rlhf.models import Policy
from tests import tiny


@pytest.mark.parametrize("family", [family for family in tiny.FAST if family != "opt"])  # OPT has no MLP module
def test_the_last_mlp_gives_only_the_states_that_are_read(model, family):
    policy, filled = Policy.load(model(family), tiny.compute()), []
    for name, module in policy.model.named_modules():
        if name.endswith(".mlp"):
            module.register_forward_hook(lambda _, __, states: filled.append(int(states.any(-1).sum())))
    policy.backbone.hidden([(5, 6, 7, 8), (5, 6, 9)], [[1, 3], [1]])
    assert filled == [5, 2]


def test_an_mlp_that_answers_otherwise_for_few_tokens_is_not_pruned(model, monkeypatch):
    forward = LlamaMLP.forward
    monkeypatch.setattr(LlamaMLP, "forward", lambda self, states: forward(self, states) * (states.shape[1] > 5))
    policy, transcript = Policy.load(model(), tiny.compute()), tiny.Transcript(tuple(range(5, 15)), ((8, 10),))
    assert not policy.backbone.fallback_reason
    expected = tiny.stock_logprobs(tiny.stock(model()), transcript)
    torch.testing.assert_close(policy.read([transcript])[0], expected, atol=1e-4, rtol=1e-4)
