import pytest
import torch
from torch import nn

from rlhf.models import Policy, Reference
from rlhf.models.elementwise import install_elementwise
from rlhf.models.projection import Mode, install_projections
from tests import tiny

WIDE = {"hidden_size": 256, "intermediate_size": 512, "initializer_range": 0.05}


class GatedMLP(nn.Module):
    def __init__(self, limit=torch.inf):
        super().__init__()
        self.gate_proj, self.up_proj, self.down_proj = nn.Linear(4, 64), nn.Linear(4, 64), nn.Linear(64, 4)
        self.act_fn, self.limit = nn.SiLU(), limit

    def forward(self, inputs):
        return self.down_proj(self.act_fn(self.gate_proj(inputs)) * self.up_proj(inputs).clamp(max=self.limit))


def sped_up(module):
    mode = Mode()
    install_elementwise(module, mode, install_projections(module, mode, exclusive=True))
    return module


def test_joined_layers_that_are_given_different_inputs_each_read_their_own():
    module, (first, second) = GatedMLP(), torch.randn(2, 3, 4)
    expected = module.gate_proj(first), module.up_proj(second), module.gate_proj(second)
    sped_up(module)
    torch.testing.assert_close((module.gate_proj(first), module.up_proj(second), module.gate_proj(second)), expected)


def test_a_gated_mlp_stores_two_wide_tensors_for_the_backward_pass():
    module, stored = sped_up(GatedMLP()), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: stored.append(tensor.numel()) or tensor, lambda t: t):
        module(torch.randn(1, 10, 4))
    assert sum(stored) == 10 * (4 + 2 * 64)


def test_an_mlp_with_a_clamp_of_its_own_keeps_it():
    module, inputs = GatedMLP(limit=7.0), 30 * torch.randn(1, 10, 4)
    expected = module(inputs)
    torch.testing.assert_close(sped_up(module)(inputs), expected)


@pytest.mark.parametrize("family", ["llama", "gpt_neox"])
def test_a_reference_that_released_its_weights_still_scores_and_pulls_the_policy_back(model, family):
    folder = model(family, **WIDE)
    policy, frozen = Policy.load(folder, tiny.compute(), lora_rank=0), Policy.load(folder, tiny.compute())
    assert not any(layer.weight.numel() for layer in frozen.backbone.layers)
    torch.testing.assert_close(frozen.logprobs(tiny.transcripts()), policy.logprobs(tiny.transcripts()))
    tiny.disturb(policy.weights.trainable)
    Reference(frozen, adapter_off=False).pull(policy, 0.0)
    torch.testing.assert_close(policy.model.state_dict(), tiny.stock(folder).state_dict())


def test_bf16_gradients_point_where_fp32_ones_do(model):
    folder, gradients = model("qwen2", **WIDE), []
    for precision in ("fp32", "bf16"):
        torch.manual_seed(0)
        policy = Policy.load(folder, tiny.compute(precision=precision), lora_rank=4)
        tiny.disturb(policy.weights.trainable, 0.01)
        gradients.append(
            torch.autograd.grad(policy.read(tiny.transcripts())[0].sum(), [*policy.weights.trainable.values()])
        )
    assert max(float((ours - exact).norm() / exact.norm()) for exact, ours in zip(*gradients, strict=True)) < 0.05
