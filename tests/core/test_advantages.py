import statistics

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from rlhf.core import advantages, masked

lengths = st.lists(st.integers(0, 9), min_size=1, max_size=5)
shares = st.floats(0, 1)


def plain_gae(rewards, values, final_value, discount, gae_lambda):
    result, running, following = [], 0.0, final_value
    for reward, value in zip(reversed(rewards), reversed(values), strict=True):
        running = reward + discount * following - value + discount * gae_lambda * running
        result.insert(0, running)
        following = value
    return result


@given(lengths, shares, shares, st.sampled_from([0.0, 1e30, float("nan"), float("inf")]))
@example([0, 1, 4, 9], 0.9, 0.8, float("nan"))
def test_gae_equals_a_plain_loop_whatever_lies_in_masked_slots(lengths, discount, gae_lambda, garbage):
    torch.manual_seed(0)
    mask = masked.length_mask(lengths)
    rewards, values = (torch.randn(mask.shape).masked_fill(~mask, garbage) for _ in range(2))
    finals = torch.randn(len(lengths))
    measured = advantages.generalized_advantages(rewards, values, finals, mask, discount, gae_lambda)
    for row, length in enumerate(lengths):
        inputs = rewards[row, :length].tolist(), values[row, :length].tolist(), finals[row].item()
        assert measured[row, :length].tolist() == pytest.approx(plain_gae(*inputs, discount, gae_lambda), abs=1e-4)
    assert not measured[~mask].any()


def test_gae_at_lambda_one_is_the_return_less_the_value():
    mask = masked.length_mask([6, 3])
    rewards, values = torch.randn(2, 2, 6)
    expected = masked.keep(advantages.discounted_sums(rewards, mask, 0.9) - values, mask)
    torch.testing.assert_close(
        advantages.generalized_advantages(rewards, values, torch.zeros(2), mask, 0.9, 1), expected
    )


@given(st.lists(st.tuples(st.integers(0, 2), st.floats(-5, 5, width=32)), min_size=1, max_size=12))
def test_group_baselines_equal_their_definitions_for_groups_of_any_size(rows):
    groups, scores = (torch.tensor(column) for column in zip(*rows, strict=True))
    for row, (group, score) in enumerate(rows):
        others = [value for at, (each, value) in enumerate(rows) if each == group and at != row]
        centred = score - statistics.fmean([score, *others])
        assert advantages.group_centred(scores, groups)[row] == pytest.approx(centred, abs=1e-5)
        left_out = score - statistics.fmean(others) if others else 0
        assert advantages.leave_one_out(scores, groups)[row] == pytest.approx(left_out, abs=1e-5)
        deviation = statistics.stdev([score, *others]) if others else 0
        assert advantages.group_deviation(scores, groups)[row] == pytest.approx(deviation, abs=1e-5)


def test_whitening_ignores_masked_slots():
    mask = masked.length_mask([3, 1])
    values = torch.tensor([[1.0, 2, 4], [9, float("nan"), 1e9]])
    kept = values[mask]
    torch.testing.assert_close(masked.whiten(values, mask)[mask], (kept - kept.mean()) / kept.std())
