"""Each fault is planted in the log of a healthy run, whose noise and pace are drawn at random."""

from collections import Counter

import numpy as np
import pytest

from rlhf.evaluation.diagnosis import diagnose
from rlhf.evaluation.history import History
from rlhf.evaluation.run_log import RunLog

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

SETTINGS = {"prompts_per_step": 8, "samples_per_prompt": 4, "estimator": "group", "ratio": "token", "gae_lambda": 1.0}


class Log:
    """`time` runs from 0 to 1, and `learned` follows it at the run's own pace."""

    def __init__(self, seed, steps=100, job="rl"):
        self.random, self.job, self.settings = np.random.default_rng(seed), job, dict(SETTINGS)
        self.step = np.arange(1.0, steps + 1)
        self.time = self.step / steps
        self.learned = 1 - np.exp(-self.time * self.random.choice([2, 5, 20]))
        self.columns = {"step": self.step, "learning_rate": np.minimum(20 * self.time, (1 - self.time) / 0.95)}
        if job == "rl":
            self.set(reward=self.noisy(0.2 + 0.6 * self.learned, 0.1), kl=self.noisy(5 * self.learned, 0.3))
            self.set(eval_reward=self.checks(0.2 + 0.6 * self.learned, 0.04))
            self.set(eval_judge=self.checks(2 * self.learned, 0.15), entropy=self.noisy(2 - self.learned, 0.1))
            self.set(equal_groups=self.random.binomial(8, 0.3 + 0.3 * self.learned) / 8, unscored=0, length=30)
            self.set(stopped=self.random.binomial(32, 0.8, steps) / 32, sampler_gap=0.01, clip_fraction=0.02)
        else:
            self.set(loss=self.noisy(3 - self.learned, 0.2), eval_loss=self.checks(3 - self.learned, 0.005))

    def noisy(self, values, deviation):
        """With heavy tails, and correlated from step to step."""
        draws = self.random.standard_t(5, len(self.step) + 1)
        return values + deviation * (draws[1:] + 0.3 * draws[:-1]) / 1.35

    def checks(self, values, deviation):
        return np.where(self.step % 25 == 0, self.noisy(values, deviation), np.nan)

    def set(self, **columns):
        self.columns |= {name: np.zeros(len(self.step)) + values for name, values in columns.items()}
        return self

    def stuck(self, **columns):
        flat = {"reward": self.noisy(0.2, 0.1), "eval_reward": self.checks(0.2, 0.04)}
        return self.set(**flat | columns)

    def given(self, **settings):
        self.settings |= settings
        return self

    def diagnosis(self, upto=None):
        history = History({name: values[:upto] for name, values in self.columns.items()})
        return diagnose(RunLog("run", self.job, self.settings, history))


def hill(log):
    return np.interp(log.time, [0, 0.4, 1], [0, 1, 0])


FAULTS = [
    ("equal_groups", lambda log: log.stuck(equal_groups=1.0, kl=0)),
    ("constant", lambda log: log.set(**{"reward/format": 0})),
    ("constant", lambda log: log.set(**{"reward/format": np.nan})),
    ("constant", lambda log: log.stuck(reward=0.1 + 0.2)),
    ("cut_off", lambda log: log.stuck(stopped=0.1)),
    ("unscored", lambda log: log.set(unscored=8)),
    ("shortened_for_reward", lambda log: log.set(shortened_for_reward=np.where(log.step % 2, 16, np.nan))),
    ("kl_still", lambda log: log.stuck(kl=log.noisy(0, 0.03))),
    ("kl_explodes", lambda log: log.set(kl=80 * log.time**4)),
    ("kl_explodes", lambda log: log.given(kl_budget=1)),
    ("entropy", lambda log: log.stuck(entropy=2 * np.exp(-20 * log.time))),
    ("clipping", lambda log: log.stuck(clip_fraction=0.4)),
    ("skipped", lambda log: log.set(skipped_updates=log.step // 10)),
    ("critic", lambda log: log.stuck(explained_variance=-0.1).given(gae_lambda=0.95)),
    ("sampler_gap", lambda log: log.set(sampler_gap=0.5)),
    ("relapse", lambda log: log.set(reward=log.noisy(hill(log), 0.1))),
    ("validation_reward", lambda log: log.set(eval_reward=log.checks(hill(log), 0.04))),
    ("validation_judge", lambda log: log.set(eval_judge=log.checks(2 * hill(log), 0.1))),
    ("tool_errors", lambda log: log.stuck(tool_calls=2, tool_errors=1)),
    ("tool_errors", lambda log: log.set(tool_calls=0, turns=2, tool_errors=2)),
    ("tool_timeouts", lambda log: log.set(tool_calls=2, tool_timeouts=0.5)),
    ("no_tool_calls", lambda log: log.set(tool_calls=0, turns=1).given(tools=["tools.py:add"])),
]
SUPERVISED_FAULTS = [
    ("flat_loss", lambda log: log.set(loss=log.noisy(3, 0.2), eval_loss=np.nan)),
    ("relapse", lambda log: log.set(loss=log.noisy(3 - 2 * hill(log), 0.2))),
    ("validation_loss", lambda log: log.set(eval_loss=log.checks(3 - hill(log), 0.005))),
    ("skipped", lambda log: log.set(skipped_updates=log.step)),
]
PLANTED = [("rl", *fault) for fault in FAULTS] + [("sft", *fault) for fault in SUPERVISED_FAULTS]


@pytest.mark.parametrize(("job", "check", "plant"), PLANTED)
def test_a_planted_fault_is_named_and_no_other(job, check, plant):
    found = Counter(tuple(plant(Log(seed, 300, job)).diagnosis().problems) for seed in range(40))
    print(check, found)
    assert found[(check,)] >= (26 if check == "flat_loss" else 36)


@pytest.mark.parametrize("job", ["rl", "sft"])
@pytest.mark.parametrize("steps", [50, 100, 400, 2000])
def test_healthy_runs_get_no_false_alarm_at_their_end_or_on_the_way(job, steps):
    logs = [Log(seed, steps, job) for seed in range(200)]
    ended = [log.diagnosis() for log in logs]
    live = [log.diagnosis(log.random.integers(steps)) for log in logs]
    alarms = [Counter(check for each in found for check in each.problems) for found in (ended, live)]
    learning = sum(each.headline == "learning" for each in ended)
    print(job, steps, alarms, learning)
    assert alarms[0].total() <= 2 and alarms[1].total() <= 3
    assert learning >= (140 if steps == 50 else 180)


@pytest.mark.parametrize("steps", [20, 100, 2000])
def test_noise_is_seldom_called_learning_or_a_relapse(steps):
    found = [Log(seed, steps).stuck().diagnosis() for seed in range(200)]
    headlines = Counter(each.headline for each in found)
    print(steps, headlines)
    assert headlines["no clear gain"] >= 190


def test_what_is_harmless_beside_a_rising_reward_is_only_noted():
    solved = {"equal_groups": 0.95, "stopped": 0, "explained_variance": 0, "kl": 0.01, "reward/format": 1}
    log = Log(1).set(**solved, tool_calls=1, tool_errors=0.3)
    found = log.set(entropy=np.exp(-9 * log.time)).diagnosis()
    assert (found.headline, found.problems) == ("learning", [])
    assert {each.check for each in found.symptoms} == {"equal_groups", "cut_off", "constant", "entropy", "tool_errors"}


@pytest.mark.parametrize(("accuracy", "headline"), [(0.8, "learning"), (0.5, "not learning")])
def test_accuracy_on_pairs_shows_learning_that_a_noisy_loss_hides(accuracy, headline):
    log = Log(0, 40, "reward")
    log.set(loss=0.6 + 0.2 * (-1) ** log.step, eval_loss=np.nan, accuracy=log.random.binomial(8, accuracy, 40) / 8)
    assert log.diagnosis().headline == headline


def test_a_run_is_not_blamed_while_it_warms_up():
    log = Log(0, 5000).stuck(kl=0, stopped=0)
    assert (log.diagnosis(200).problems, log.diagnosis(300).problems) == ([], ["cut_off", "kl_still"])


def test_what_an_algorithm_does_by_design_is_no_problem():
    assert not Log(0).stuck(clip_fraction=0.4).given(ratio="geometric").diagnosis().problems
    assert not Log(0).stuck(equal_groups=0.9, explained_variance=0).given(estimator="gae").diagnosis().problems


@pytest.mark.parametrize("job", ["rl", "sft"])
def test_a_log_of_any_length_or_of_nulls_is_diagnosed(job):
    log = Log(0, 40, job)
    assert [log.diagnosis(steps).headline == "too early to tell" for steps in range(12)] == [True] * 10 + [False] * 2
    log.set(**dict.fromkeys(log.columns.keys() - {"step"}, np.nan))
    assert "nan" not in str(log.diagnosis())
