from functools import partial

import pytest
import torch
import transformers
from packaging.version import Version
from transformers.models.llama import modeling_llama

from rlhf.kernels import rope
from rlhf.kernels.compiler import Compiler
from rlhf.models import Policy
from tests import tiny


@pytest.fixture
def turns(monkeypatch):
    calls, turned = [], rope._rotate
    monkeypatch.setattr(rope, "_rotate", lambda *tensors: calls.append(1) or turned(*tensors))
    return calls


@pytest.mark.skipif(Version(transformers.__version__) < Version("5.25"), reason="the stock rope cannot be replaced")
@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "mistral", "gemma2", "gemma3_text"])
def test_the_engine_rotates_and_other_models_of_the_family_are_left_alone(model, family, turns):
    policy, other = Policy.load(model(family), tiny.compute()), tiny.stock(model(family))
    policy.backbone.mode.compiler.enabled = False
    turns.clear()
    policy.read(tiny.transcripts())
    tiny.stock_logprobs(other, tiny.transcripts()[0])
    assert len(turns) == policy.backbone.config.num_hidden_layers


def test_values_and_gradients_are_the_stock_ones_for_any_angles():
    queries, keys = torch.randn(2, 4, 5, 8, requires_grad=True), torch.randn(2, 1, 5, 8, requires_grad=True)
    angles, results = torch.randn(2, 2, 5, 8), []
    for rotate in (modeling_llama.apply_rotary_pos_emb, partial(rope.rope, compiler=Compiler())):
        turned = torch.cat(rotate(queries, keys, *angles), 1)
        results.append((turned, torch.autograd.grad(turned.sin().sum(), (queries, keys))))
    torch.testing.assert_close(*results)


def test_a_model_that_turns_the_other_way_keeps_doing_so(model, monkeypatch):
    half = modeling_llama.rotate_half
    monkeypatch.setattr(modeling_llama, "rotate_half", lambda states: -half(states))
    transcript = tiny.transcripts()[0]
    ours = Policy.load(model(), tiny.compute()).read([transcript])[0]
    torch.testing.assert_close(ours, tiny.stock_logprobs(tiny.stock(model()), transcript), atol=1e-4, rtol=1e-4)
