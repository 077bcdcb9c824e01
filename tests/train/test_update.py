import math

import pytest
import torch
from transformers import get_scheduler

from rlhf.errors import UserError
from rlhf.train.supervised import SupervisedLoop
from rlhf.train.update import ParameterGroup, Term, Updater, learning_rate_schedule, linear_decay
from tests.tiny import DEVICE


def update(updater, loss):
    return updater.apply(0, updater.accumulate(lambda: [Term(loss(), {})])["loss"])


@pytest.mark.parametrize("loss", [lambda w: w.sum() + math.nan, lambda w: (w - w.detach()).sqrt().sum()])
def test_a_loss_or_gradient_that_is_not_finite_never_reaches_the_weights(loss):
    weight = torch.nn.Parameter(torch.ones(2, device=DEVICE))
    updater = Updater([ParameterGroup("model", {"weight": weight}, 0.1)])
    for _ in range(4):
        update(updater, lambda: loss(weight))
    assert updater.skipped == 4
    with pytest.raises(UserError, match="not finite 5 times"):
        update(updater, lambda: loss(weight))
    assert weight.tolist() == [1, 1] and not any(map(torch.any, updater.optimizer.state[weight].values()))


def test_a_large_critic_gradient_does_not_shrink_the_policys():
    policy, critic = (torch.nn.Parameter(torch.ones(1, device=DEVICE)) for _ in range(2))
    updater = Updater(
        [ParameterGroup("model", {"weight": policy}, 0.1), ParameterGroup("critic", {"weight": critic}, 0.1)]
    )
    assert update(updater, lambda: (0.5 * policy + 1000 * critic).sum()) == 0.5
    assert [updater.optimizer.state[each]["exp_avg"].item() for each in (policy, critic)] == pytest.approx([0.05, 0.1])


def test_the_schedule_peaks_after_its_warmup_and_wastes_no_step():
    factors = [linear_decay(100)(step) for step in range(100)]
    assert factors.index(1.0) == 5 and min(factors) > 0 and factors[-1] < 0.02
    assert linear_decay(1)(0) == 1


class Sized:
    def size(self, item):
        return item[1]


@pytest.mark.parametrize("sizes", [[1] * 23, [6] * 10, [8, 1, 1, 8, 8, 1], [3]])
def test_each_epoch_holds_every_item_once_in_batches_that_are_never_empty(sizes):
    items = list(enumerate(sizes))
    loop = SupervisedLoop(Sized(), items, 8, updater=None)
    assert loop.steps_per_epoch == math.ceil(sum(sizes) / 8)
    for epoch in range(5):
        batches = [loop.batch(epoch * loop.steps_per_epoch + step) for step in range(loop.steps_per_epoch)]
        assert all(batches) and sorted(item for batch in batches for item in batch) == items


@pytest.mark.parametrize("kind", ["linear", "cosine", "constant"])
@pytest.mark.parametrize("warmup", [0, 4, 0.2])
def test_after_the_warm_up_a_schedule_is_that_of_transformers(kind, warmup):
    rise = 4 if warmup else 0
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.zeros(1))], lr=1)
    (theirs,) = get_scheduler(kind.replace("constant", "constant_with_warmup"), optimizer, rise, 20).lr_lambdas
    ours = learning_rate_schedule(kind, 20, warmup)
    assert [*map(ours, range(rise, 20))] == pytest.approx([*map(theirs, range(rise, 20))])
    assert [*map(ours, range(rise))] == [0.2, 0.4, 0.6, 0.8][:rise]  # theirs wastes its first step, at 0


def test_weight_decay_shrinks_matrices_alone():
    parameters = {"matrix": torch.nn.Parameter(torch.ones(2, 2)), "bias": torch.nn.Parameter(torch.ones(2))}
    Updater([ParameterGroup("model", parameters, 0.1, weight_decay=0.5)]).apply(0, loss=0.0)
    assert [each.mean().item() for each in parameters.values()] == pytest.approx([0.95, 1])
