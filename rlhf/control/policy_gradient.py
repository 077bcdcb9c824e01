"""REINFORCE, A2C, PPO, GRPO and RLOO. This is only wiring: the loop is the one that trains language models."""

from dataclasses import dataclass, replace
from typing import Any

from rlhf.algorithms import PRESETS, Algorithm
from rlhf.control.actor_critic import ActorCritic
from rlhf.control.collector import Collector
from rlhf.control.environments import EnvSource, make_env
from rlhf.control.result import Result, Stop, greedy
from rlhf.control.validation import check_counts, check_fractions, check_positive
from rlhf.errors import UserError
from rlhf.train.online import OnlineLoop
from rlhf.train.update import ParameterGroup, Updater


def control_preset(name: str, discount: float, **changes: Any) -> Algorithm:
    """A preset without what suits only text: the overlong penalty, a value clip made for scores near 1, and PPO's
    single pass and distrust of its critic."""
    if name not in PRESETS:
        raise UserError(f"Unknown algorithm {name!r}. Choose from {', '.join(PRESETS)}.")
    preset = replace(PRESETS[name], discount=discount, value_clip=None, overlong_penalty=0.0)
    classic: dict[str, Any] = {"update_epochs": 2, "minibatches": 1, "gae_lambda": 0.95} if name == "ppo" else {}
    return replace(preset, **classic | changes)


@dataclass(frozen=True)
class PolicyGradientSettings:
    algorithm: Algorithm
    steps: int = 20_000  # environment steps; episodes are played whole, so the last round passes this
    episodes_per_round: int = 16
    group_size: int = 8  # episodes that share a reset seed, if the algorithm compares groups
    horizon: int = 1000  # steps after which an episode is cut, as by a time limit
    learning_rate: float = 1e-2  # both rates fall in a straight line, to zero at `steps`
    critic_learning_rate: float = 1e-2
    hidden: tuple[int, ...] = (64,)  # widths of the hidden layers

    def __post_init__(self) -> None:
        if not isinstance(self.algorithm, Algorithm):
            raise UserError(f"algorithm must be an Algorithm, as from control_preset, not {self.algorithm!r}.")
        if self.algorithm.overlong_penalty:
            raise UserError("overlong_penalty applies only to a language model's replies: set it to 0.")
        counts = ("steps", "episodes_per_round", "group_size", "horizon")
        check_counts(**{name: getattr(self, name) for name in counts}, hidden=min(self.hidden, default=1))
        check_positive(learning_rate=self.learning_rate, critic_learning_rate=self.critic_learning_rate)
        check_fractions(discount=self.algorithm.discount)
        if self.algorithm.compares_groups and (self.group_size < 2 or self.episodes_per_round % self.group_size):
            raise UserError(
                f"group_size ({self.group_size}) must be at least 2 and divide episodes_per_round "
                f"({self.episodes_per_round})."
            )


def train_policy_gradient(
    env: EnvSource, settings: PolicyGradientSettings, seed: int = 0, stop: Stop | None = None
) -> Result:
    algorithm = settings.algorithm
    agent = ActorCritic(make_env(env), settings.hidden, algorithm.needs_critic, seed)
    group_size = settings.group_size if algorithm.compares_groups else 1
    groups = settings.episodes_per_round // group_size
    collector = Collector(env, agent, groups=groups, group_size=group_size, horizon=settings.horizon, seed=seed)

    trained = [ParameterGroup("actor", dict(agent.actor.named_parameters()), settings.learning_rate)]
    if agent.critic is not None:
        trained.append(ParameterGroup("critic", dict(agent.critic.named_parameters()), settings.critic_learning_rate))
    # Rounds grow as episodes lengthen, so the schedule follows environment steps and not the loop's count.
    remaining = 1.0
    loop = OnlineLoop(agent, collector, algorithm, Updater(trained, schedule=lambda _: remaining), seed=seed)

    while (remaining := 1 - collector.steps / settings.steps) > 0:
        loop.step()
        if stop and stop(greedy(agent.actor.scores), collector.steps):
            break
    return Result(agent.actor.scores, tuple(collector.curve), collector.steps)
