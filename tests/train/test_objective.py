from dataclasses import replace

import pytest
import torch

from rlhf.algorithms import PRESETS
from rlhf.core.losses import loss_weights
from rlhf.core.masked import length_mask
from rlhf.data import Transcript
from rlhf.sanity_checks.enumerable import HORIZON, KL_COEF, PROMPTS, REPLIES, EnumerableTask
from rlhf.train.credit import Credit, assign_credit
from rlhf.train.experience import Batch, Decisions, Experience
from rlhf.train.objective import online_term
from tests import tiny

WITH_K3 = {"grpo-k3": replace(PRESETS["grpo"], kl_placement="k3_loss", entropy_coef=0.1)}


def episode(reward, length=3, group=0, drift=0.0):
    rewards, zeros = torch.zeros(length), torch.zeros(length)
    rewards[-1] = reward
    return Experience(None, group, zeros, zeros - drift, zeros, rewards)


@pytest.mark.parametrize("size", [3, 7, 8])
@pytest.mark.parametrize("name", [name for name, preset in PRESETS.items() if preset.compares_groups])
def test_a_group_of_equal_rewards_has_exactly_zero_task_advantage(name, size):
    episodes = [episode(0.35, length=1 + at) for at in range(size)] + [episode(0, group=1), episode(1, group=1)]
    advantages = assign_credit(Batch.of(episodes), PRESETS[name], 0.05).advantages
    assert not advantages[:size].any()
    assert advantages[-2, 0] < 0 < advantages[-1, 0]


def test_scaling_a_group_of_equal_rewards_does_not_magnify_its_kl():
    episodes = [episode(0.35, length=1, drift=drift) for drift in (0.0, 0.2)]
    assert assign_credit(Batch.of(episodes), PRESETS["grpo"], 0.05).advantages[:, 0].tolist() == pytest.approx(
        [0.005, -0.005]
    )


@pytest.mark.parametrize("shift", [-100.0, 100.0])
@pytest.mark.parametrize("name", PRESETS | WITH_K3)
def test_loss_and_gradients_stay_finite_at_huge_log_ratios_and_ignore_masked_slots(name, shift):
    algorithm, mask = (PRESETS | WITH_K3)[name], length_mask([4, 1, 2])
    results = []
    for garbage in (0.0, shift, float("nan")):

        def filled(value, garbage=garbage):
            return (torch.zeros(mask.shape) + value).masked_fill(~mask, garbage)

        leaves = [torch.full((7,), value, requires_grad=True) for value in (shift, 1.0, 0.5)]
        batch = Batch(mask, filled(0), filled(0), filled(0), filled(0), torch.zeros(3, dtype=int), torch.zeros(3))
        credit = Credit(filled(torch.tensor([[1.0], [-1.0], [-2.0]])), filled(1))
        weights = loss_weights(mask, algorithm.reduction, 4)
        term = online_term(Decisions(*leaves), batch, credit, weights, algorithm, 0.1, on_policy=False)
        gradients = torch.autograd.grad(term.loss, leaves, materialize_grads=True)
        results.append(torch.cat([term.loss[None], *gradients, torch.tensor([*map(float, term.sums.values())])]))
    assert results[0].isfinite().all()
    assert torch.equal(results[0], results[1]) and torch.equal(results[0], results[2])


@pytest.fixture(scope="module")
def exact():
    """One prompt's replies under a policy away from its reference, and the true gradient of each term."""
    task = EnumerableTask(seed=0)
    tiny.disturb(task.policy.weights.trainable, 0.1)
    logprobs = task.logprobs()[0]
    terms = logprobs.exp() @ task.rewards[0], -KL_COEF * logprobs.exp() @ (logprobs - task.reference_logprobs[0])
    weights = list(task.stock.parameters())
    truths = [flat(torch.autograd.grad(term, weights, retain_graph=True)) for term in terms]
    return task, logprobs.detach().exp(), truths


def flat(gradients):
    return torch.cat([gradient.to_dense().flatten() for gradient in gradients])


def expected_gradient(exact, algorithm, reward_share, kl_coef):
    """The mean, over every pair of replies, of the real loss's gradient. Nothing is sampled.

    The pairs are the groups of one batch, with each row's weight multiplied by its pair's probability.
    """
    task, probabilities, _ = exact
    prompt = PROMPTS[0].ids
    traces = [Transcript(prompt + reply, ((len(prompt), len(prompt) + len(reply)),)) for reply in REPLIES]
    olds, references = task.policy.logprobs(traces), task.reference.logprobs(traces)
    singles = []
    for trace, old, reference, reward in zip(traces, olds, references, task.rewards[0], strict=True):
        rewards = torch.zeros_like(old)
        rewards[-1] = reward_share * reward
        # Any baseline that depends on the state alone must leave the expectation as it is.
        values = torch.tensor(trace.ids[-len(old) - 1 : -1]) * 0.3 * algorithm.needs_critic
        singles.append(Experience(trace, 0, old, reference, values, rewards))
    pairs = torch.cartesian_prod(*[torch.arange(len(REPLIES))] * 2)
    episodes = [replace(singles[reply], group=at // 2) for at, reply in enumerate(pairs.flatten().tolist())]
    batch = Batch.of(episodes)
    weights = loss_weights(batch.mask, algorithm.reduction, HORIZON)
    weights = weights * probabilities[pairs].prod(1).repeat_interleave(2)[:, None]
    logprobs = task.policy.read([each.trace for each in episodes])[0]
    decisions = Decisions(logprobs, torch.zeros_like(logprobs), torch.zeros_like(logprobs))
    term = online_term(decisions, batch, assign_credit(batch, algorithm, kl_coef), weights, algorithm, kl_coef, True)
    return -flat(torch.autograd.grad(term.loss, [*task.policy.weights.trainable.values()]))


def direction_error(measured, truth):
    return float((measured / measured.norm() - truth / truth.norm()).norm())


@pytest.mark.parametrize("name", PRESETS)
def test_the_kl_term_of_every_preset_has_the_true_gradient(exact, name):
    # Whitening rescales the whole gradient, and a lambda below 1 trusts a critic that here is arbitrary.
    preset = PRESETS[name]
    algorithm = replace(
        preset, gae_lambda=1.0, advantage_scale="group" if preset.advantage_scale == "group" else "none"
    )
    assert direction_error(expected_gradient(exact, algorithm, 0, KL_COEF), exact[2][1]) < 1e-3


@pytest.mark.parametrize("name", ["ppo", "grpo", "rloo", "reinforce++", "dr_grpo", "dapo"])
def test_without_reward_scaling_the_expected_gradient_is_the_objectives(exact, name):
    algorithm = replace(PRESETS[name], gae_lambda=1.0, advantage_scale="none")
    assert direction_error(expected_gradient(exact, algorithm, 1, KL_COEF), sum(exact[2])) < 1e-3


def test_the_papers_forms_are_biased_as_documented(exact):
    unscaled = replace(PRESETS["grpo"], advantage_scale="none")
    assert (
        direction_error(expected_gradient(exact, replace(unscaled, kl_placement="k3_loss"), 0, KL_COEF), exact[2][1])
        > 0.1
    )
    assert direction_error(expected_gradient(exact, replace(unscaled, reduction="sequence"), 1, 0), exact[2][0]) > 0.05
