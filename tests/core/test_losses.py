import pytest
import torch

from rlhf.core import losses, masked


@pytest.mark.parametrize(
    ("ratio", "advantage", "loss", "gradient"),
    [(1.0, 2, -2, -2), (1.5, 2, -2.6, 0), (1.5, -2, 3, 2), (0.5, 2, -1, -2), (0.5, -2, 1.6, 0), (1.25, 2, -2.5, -2)],
)
def test_clipping_only_removes_the_gain_of_moving_too_far(ratio, advantage, loss, gradient):
    ratios = torch.tensor(ratio, requires_grad=True)
    measured, clipped = losses.clipped_policy_loss(ratios, torch.tensor(float(advantage)), 0.2, 0.3)
    assert measured.item() == pytest.approx(loss)
    assert torch.autograd.grad(measured, ratios)[0] == gradient
    assert clipped == (gradient == 0)


def test_a_value_gets_no_credit_for_moving_past_the_clip():
    values, old, targets = torch.tensor([0.1, 0.9, -1.0]), torch.zeros(3), torch.ones(3)
    assert losses.clipped_value_loss(values, old, targets, 0.2).tolist() == pytest.approx([0.405, 0.32, 2])
    assert losses.clipped_value_loss(values, old, targets, None).tolist() == pytest.approx([0.405, 0.005, 2])


def test_k3_averages_to_the_kl():
    p, q = torch.tensor([0.7, 0.2, 0.1]), torch.tensor([0.2, 0.3, 0.5])
    torch.testing.assert_close(p @ losses.k3((q / p).log()), p @ (p / q).log())


def test_the_reductions_weight_tokens_rows_or_a_constant():
    mask = masked.length_mask([1, 3])
    rows = {name: losses.loss_weights(mask, name, 5).sum(1).tolist() for name in ("token", "sequence", "constant")}
    assert rows == {"token": [0.25, 0.75], "sequence": [0.5, 0.5], "constant": pytest.approx([0.1, 0.3])}
