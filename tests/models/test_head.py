from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from rlhf.models.head import Head
from rlhf.models.mode import Mode
from tests.tiny import DEVICE

ROWS, VOCABULARY = 50, 300


def make(trains, dtype=torch.float32, width=4, **config):
    torch.manual_seed(0)
    layer = torch.nn.Linear(width, VOCABULARY, device=DEVICE).requires_grad_(trains)
    head = Head(layer, SimpleNamespace(**config), Mode(dtype))
    head.tile, hidden = 8, torch.randn(ROWS, width, device=DEVICE, requires_grad=True)
    return layer, head, hidden, torch.randint(VOCABULARY, (ROWS,), device=DEVICE)


@pytest.mark.parametrize("softcap", [None, 1.5])
@pytest.mark.parametrize("entropies", [False, True])
@pytest.mark.parametrize("trains", [False, True])
def test_tiles_give_the_values_and_gradients_of_whole_logits(trains, entropies, softcap):
    layer, head, hidden, targets = make(trains, width=20, final_logit_softcapping=softcap)
    logits = softcap * (layer(hidden) / softcap).tanh() if softcap else layer(hidden)
    distribution = torch.distributions.Categorical(logits=logits / 0.7)
    expected = distribution.log_prob(targets), distribution.entropy() * entropies
    measured = head.logprobs(hidden, targets, 0.7, entropies=entropies)
    torch.testing.assert_close(measured, expected)
    weights, leaves = torch.randn(2, ROWS, device=DEVICE), [hidden, *(layer.parameters() if trains else ())]
    ours, theirs = (torch.autograd.grad((torch.stack(each) * weights).sum(), leaves) for each in (measured, expected))
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_gradient_that_is_already_allocated_is_added_to(dtype):
    layer, head, hidden, targets = make(True, dtype, width=20)
    expected = torch.autograd.grad(layer(hidden).log_softmax(1).gather(1, targets[:, None]).sum(), layer.weight)[0]
    layer.weight.grad = torch.ones_like(layer.weight)
    head.logprobs(hidden, targets, 1.0)[0].sum().backward()
    assert (layer.weight.grad - 1 - expected).norm() < (1e-5 if dtype == torch.float32 else 0.02) * expected.norm()


def test_a_target_too_unlikely_for_fp32_keeps_its_log_probability():
    layer, head, hidden, targets = make(False)
    expected = (layer(hidden) / 0.005).log_softmax(1).gather(1, targets[:, None])[:, 0]
    assert expected.min() < -200
    torch.testing.assert_close(head.logprobs(hidden, targets, 0.005)[0], expected, atol=1e-3, rtol=1e-4)


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.size = max(self.size, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result


@pytest.mark.parametrize("trains", [False, True])
def test_logits_never_exist_for_more_than_a_tile(trains):
    _, head, hidden, targets = make(trains)
    stored = []
    hooks = torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: stored.append(tensor.numel()) or tensor, lambda t: t
    )
    with LargestTensor() as largest, hooks:
        head.logprobs(hidden, targets, 1.0)[0].sum().backward()
    assert VOCABULARY < largest.size <= head.tile * VOCABULARY
    assert sum(stored) < head.tile * VOCABULARY


def test_a_large_shift_of_all_logits_costs_no_precision_in_bf16():
    layer, head, hidden, targets = make(False, torch.bfloat16)
    layer.weight[:, 0] += 100
    expected = layer(hidden).log_softmax(1).gather(1, targets[:, None])[:, 0]
    torch.testing.assert_close(head.logprobs(hidden, targets, 1.0)[0], expected, atol=0.02, rtol=0)
