import math
from dataclasses import replace

import pytest
import torch

from rlhf.algorithms import PRESETS
from rlhf.errors import UserError
from rlhf.train.credit import episode_scores
from rlhf.train.experience import Batch, Decisions, Draw, Experience
from rlhf.train.kl_control import KLControl
from rlhf.train.online import OnlineLoop
from rlhf.train.update import ParameterGroup, Updater


class Bandit:
    """Agent and source in one. `script(draw)` gives each group's rewards, and row i takes action i % 4."""

    horizon = 1

    def __init__(self, script):
        self.script, self.logits, self.trained_on = script, torch.nn.Parameter(torch.zeros(4)), []

    def collect(self, draw):
        logprobs, zero = self.logits.detach().log_softmax(0), torch.zeros(1)
        episodes = [
            Experience((at % 4, reward), group, logprobs[[at % 4]], logprobs[[at % 4]], zero, zero + reward)
            for group, rewards in enumerate(self.script(draw))
            for at, reward in enumerate(rewards)
        ]
        return Draw(episodes, {})

    def micro_batches(self, traces):
        return [range(len(traces))]

    def evaluate(self, traces, *, entropies):
        self.trained_on += [reward for _, reward in traces if torch.is_grad_enabled()]
        policy = torch.distributions.Categorical(logits=self.logits.expand(len(traces), 4))
        return Decisions(
            policy.log_prob(torch.tensor([at for at, _ in traces])), policy.entropy(), torch.zeros(len(traces))
        )


def run(script, name="grpo", steps=1, **changes):
    bandit = Bandit(script)
    loop = OnlineLoop(
        bandit,
        bandit,
        replace(PRESETS[name], **changes),
        Updater([ParameterGroup("model", {"logits": bandit.logits}, 0.1)]),
    )
    return bandit, [loop.step() for _ in range(steps)][-1]


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("name", PRESETS)
def test_an_episode_without_a_reward_enters_no_baseline_and_no_gradient(name, bad):
    clean, expected = run(lambda _: [[1, 0, 3], [2, 5]], name, steps=2)
    faulty, metrics = run(lambda _: [[1, 0, 3, bad], [2, 5], [bad, bad]], name, steps=2)
    assert torch.equal(clean.logits, faulty.logits) and clean.logits.any()
    assert (metrics["unscored"], metrics["grad_norm"]) == (3, expected["grad_norm"])


def test_a_step_with_no_reward_at_all_stops_the_run():
    with pytest.raises(UserError, match="None or NaN"):
        run(lambda _: [[math.nan] * 2])


def test_the_share_of_groups_with_equal_rewards_is_logged():
    assert run(lambda _: [[0.35, 0.35], [0, 1], [2, 2], [2, 2]])[1]["equal_groups"] == 0.75


def test_dynamic_sampling_draws_until_the_batch_is_full_of_varied_groups():
    bandit, metrics = run(lambda draw: [[7, 7], [draw, -1], [7, 7]], "dapo")
    assert sorted(bandit.trained_on) == [-1, -1, -1, 0, 1, 2]
    assert metrics["draws"] == 3
    bandit, metrics = run(lambda _: [[7, 7]], "dapo")
    assert not bandit.trained_on and metrics["draws"] == 4


def test_every_epoch_sees_each_episode_once_in_minibatches():
    bandit, metrics = run(lambda _: [[0, 1], [2, 3], [4, 5]], update_epochs=3, minibatches=2)
    assert metrics["updates"] == 6
    assert [sorted(bandit.trained_on[at : at + 6]) for at in (0, 6, 12)] == [[0, 1, 2, 3, 4, 5]] * 3


def test_updates_stop_once_the_policy_has_moved_past_target_kl():
    assert 1 < run(lambda _: [[0, 1, 0, 0]], update_epochs=20, target_kl=0.01)[1]["updates"] < 5


def test_the_entropy_bonus_keeps_the_policy_spread():
    spreads = [run(lambda _: [[0, 1, 0, 0]], "rloo", steps=60, entropy_coef=coef)[0].logits.std() for coef in (0, 3)]
    assert spreads[1] < spreads[0] / 10


@pytest.mark.parametrize("start", [0.05, 0.2])
@pytest.mark.parametrize("budget", [1.0, 4.0])
def test_the_controller_settles_a_policy_with_momentum_at_the_budget(budget, start):
    # The distance moved climbs a concave reward, less the penalty on its square, which is the KL.
    control, distance, momentum, kls = KLControl(start, budget, steps=200), 0.0, 0.0, []
    for _ in range(200):
        momentum += 0.1 * (0.26 - 0.06 * distance - 2 * control.coef * distance - momentum)
        distance += 0.3 * momentum
        kls.append(distance**2)
        distance, control = distance * control.pull(kls[-1], len(kls)), control.after(kls[-1])
    assert kls[-40:] == pytest.approx([budget] * 40, rel=0.2)
    assert max(kls) < 1.5 * budget
    assert KLControl(start).after(99.0).coef == start


def test_a_masked_episode_counts_in_the_baseline_and_has_no_loss():
    class Masking(Bandit):
        def collect(self, draw):
            return Draw([replace(each, masked=each.trace[1] > 1) for each in super().collect(draw).episodes], {})

    bandit = Masking(lambda draw: [[2, 3]] if draw == 0 else [[1, 1, 4]])
    updater = Updater([ParameterGroup("model", {"logits": bandit.logits}, 0.1)])
    loop = OnlineLoop(bandit, bandit, PRESETS["grpo"], updater)
    assert loop.step()["unscored"] == 0 and not bandit.logits.any()
    loop.step()
    assert bandit.trained_on == [1, 1] and bandit.logits[0] < 0  # worse than the masked one


def test_the_same_rewards_at_other_tokens_give_the_same_score():
    episodes, zeros = [], torch.zeros(64)
    for seed in range(16):
        rewards = zeros.clone()
        rewards[torch.randperm(64, generator=torch.Generator().manual_seed(seed))[:9]] = -0.1
        episodes.append(Experience(None, 0, zeros, zeros, zeros, rewards))
    assert len(episode_scores(Batch.of(episodes), 1.0).unique()) == 1
