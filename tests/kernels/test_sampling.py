import pytest
import torch

from rlhf.kernels.sampling import sample_tokens
from tests.tiny import DEVICE


def draw(logits, uniforms):
    return [each.cpu() for each in sample_tokens(logits.to(DEVICE), uniforms.to(DEVICE))]


@pytest.mark.parametrize("vocabulary", [3, 256, 512, 1000])
def test_a_draw_inverts_the_distribution_function(vocabulary):
    generator = torch.Generator().manual_seed(0)
    logits, uniforms = 3 * torch.randn(500, vocabulary, generator=generator), 1 - torch.rand(500, generator=generator)
    expected = (logits.double().softmax(1).cumsum(1) < uniforms[:, None]).sum(1)
    tokens, logprobs = draw(logits.clone(), uniforms)
    assert torch.equal(tokens, expected)
    torch.testing.assert_close(logprobs, logits.log_softmax(1).gather(1, expected[:, None])[:, 0])


@pytest.mark.parametrize("vocabulary", [768, 1000])
def test_the_extreme_random_numbers_draw_no_impossible_token(vocabulary):
    logits = torch.full((2, vocabulary), -torch.inf)
    logits[:, [300, 600]] = 0
    assert draw(logits, torch.tensor([2.0**-24, 1.0]))[0].tolist() == [300, 600]
