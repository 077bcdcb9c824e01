"""Settings that work, for every learner in both sanity environments, and one way to run any of them."""

from dataclasses import replace

from rlhf.control.dqn import DQNSettings, train_dqn
from rlhf.control.environments import EnvSource
from rlhf.control.policy_gradient import PolicyGradientSettings, control_preset, train_policy_gradient
from rlhf.control.q_learning import QLearningSettings, train_q_learning
from rlhf.control.result import Result, Stop
from rlhf.control.schedule import Decay
from rlhf.errors import UserError

Settings = QLearningSettings | DQNSettings | PolicyGradientSettings


def train(env: EnvSource, settings: Settings, seed: int = 0, stop: Stop | None = None) -> Result:
    """Run the learner that `settings` belongs to."""
    match settings:
        case QLearningSettings():
            return train_q_learning(env, settings, seed, stop)
        case DQNSettings():
            return train_dqn(env, settings, seed, stop)
        case PolicyGradientSettings():
            return train_policy_gradient(env, settings, seed, stop)
    raise UserError(f"Expected settings, such as GRID_WORLD['ppo'], not {settings!r}.")


def _grid_world(name: str, steps: int = 20_000, entropy_coef: float = 0.02) -> PolicyGradientSettings:
    # Staying put avoids the pit too. The entropy bonus and short episodes keep the search for the goal going.
    return PolicyGradientSettings(control_preset(name, 0.9, entropy_coef=entropy_coef), steps, horizon=20)


GRID_WORLD: dict[str, Settings] = {
    "q_learning": QLearningSettings(),
    "dqn": DQNSettings(),
    "double_dqn": DQNSettings(double=True),
    "reinforce": _grid_world("reinforce"),
    "reinforce_baseline": _grid_world("reinforce_baseline"),
    "a2c": _grid_world("a2c"),
    "ppo": _grid_world("ppo"),
    "grpo": _grid_world("grpo", steps=30_000, entropy_coef=0.05),
    "rloo": _grid_world("rloo", steps=30_000, entropy_coef=0.04),
}

# The cart drifts off the track over hundreds of steps, so credit has to reach far back.
_CARTPOLE_DQN = DQNSettings(
    steps=50_000,
    discount=0.995,
    lookahead=10,
    learning_rate=Decay(6e-3, 0.0),
    epsilon=Decay(1.0, 0.04, fraction=0.1),
    hidden=(64, 64),
    batch_size=128,
    updates_per_round=32,
)

CARTPOLE: dict[str, Settings] = {
    "dqn": _CARTPOLE_DQN,
    "double_dqn": replace(_CARTPOLE_DQN, double=True),
    "reinforce": PolicyGradientSettings(control_preset("reinforce", 0.99), 200_000, episodes_per_round=8),
    "reinforce_baseline": PolicyGradientSettings(
        control_preset("reinforce_baseline", 0.99), 200_000, episodes_per_round=4, critic_learning_rate=0.05
    ),
    "a2c": PolicyGradientSettings(
        control_preset("a2c", 0.99), 200_000, episodes_per_round=4, critic_learning_rate=0.05
    ),
    "ppo": PolicyGradientSettings(
        control_preset("ppo", 0.99, update_epochs=10),
        steps=96_000,  # so that a last round of 8 × 500 steps still ends within 100,000
        episodes_per_round=8,
        learning_rate=3e-3,
    ),
    # A whole episode gets one score here, and a discount would hide how long the pole stayed up.
    "grpo": PolicyGradientSettings(control_preset("grpo", 1.0), 200_000, episodes_per_round=8),
    "rloo": PolicyGradientSettings(control_preset("rloo", 1.0), 200_000, episodes_per_round=8),
}
