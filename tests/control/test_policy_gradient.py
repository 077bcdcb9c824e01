import pytest

from rlhf.algorithms import PRESETS
from rlhf.control import FiniteMDP, MDPEnv, Outcome, PolicyGradientSettings, control_preset, train
from rlhf.errors import UserError


@pytest.mark.parametrize(("reward", "best"), [(1.0, 0), (0.1, 1)])
def test_ppo_values_the_future_beyond_a_time_limit(reward, best):
    # Staying pays `reward` for ever, which at 1 is worth 10; leaving pays 2 once. Every episode is one step.
    mdp = FiniteMDP.from_outcomes(2, 2, {(0, 0): [Outcome(1, 0, reward)], (0, 1): [Outcome(1, 1, 2.0)]})
    settings = PolicyGradientSettings(control_preset("ppo", 0.9), steps=800, learning_rate=1e-3)
    assert train(MDPEnv(mdp, max_steps=1), settings).policy([0]) == best


@pytest.mark.parametrize("name", PRESETS)
def test_every_preset_of_the_loop_finds_the_better_arm(name):
    mdp = FiniteMDP.from_outcomes(2, 2, {(0, 0): [Outcome(1, 1, 0.0)], (0, 1): [Outcome(1, 1, 1.0)]})
    logits = train(MDPEnv(mdp), PolicyGradientSettings(control_preset(name, 0.9), steps=160)).scores([0])
    assert logits[0, 1] - logits[0, 0] > 0.5


@pytest.mark.parametrize("group_size", [1, 5])
def test_groups_that_cannot_be_compared_or_filled_are_refused(group_size):
    with pytest.raises(UserError, match="group_size"):
        PolicyGradientSettings(control_preset("grpo", 1.0), group_size=group_size)


def test_an_unknown_algorithm_lists_the_known_ones():
    with pytest.raises(UserError, match="rloo"):
        control_preset("trpo", 0.9)


def test_a_setting_that_only_text_can_use_is_refused():
    with pytest.raises(UserError, match="overlong_penalty"):
        PolicyGradientSettings(PRESETS["dapo"])
