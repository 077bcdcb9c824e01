"""Deep Q-learning (Mnih et al., 2015) and Double DQN (van Hasselt et al., 2016)."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from rlhf.control.environments import EnvSource, make_env, size_of
from rlhf.control.network import MLP
from rlhf.control.replay import ReplayBuffer, Transitions
from rlhf.control.result import CurvePoint, Result, Stop, greedy
from rlhf.control.schedule import Decay, value_at
from rlhf.control.validation import check_counts, check_fractions, check_positive
from rlhf.errors import UserError

QFunction = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class DQNSettings:
    """The defaults suit the 4×4 grid world."""

    steps: int = 4000  # environment steps
    discount: float = 0.9
    double: bool = False  # Double DQN
    lookahead: int = 1  # real rewards in a target; more spreads credit faster, but exploration biases it
    learning_rate: float | Decay = field(default=Decay(5e-3, 1e-3))
    epsilon: float | Decay = field(default=Decay(1.0, 0.3))  # chance of a random action
    hidden: tuple[int, ...] = (64,)  # widths of the hidden layers
    capacity: int = 50_000  # transitions kept for replay
    batch_size: int = 64  # transitions an update
    steps_per_round: int = 128  # environment steps between rounds of updates
    updates_per_round: int = 16  # the target network is refreshed before each round

    def __post_init__(self) -> None:
        counts = ("steps", "lookahead", "capacity", "batch_size", "steps_per_round", "updates_per_round")
        check_counts(**{name: getattr(self, name) for name in counts}, hidden=min(self.hidden, default=1))
        check_fractions(discount=self.discount, epsilon=value_at(self.epsilon, 0))
        check_positive(learning_rate=value_at(self.learning_rate, 0))
        if self.steps < self.steps_per_round:
            raise UserError(f"steps ({self.steps}) ends before the first update, at {self.steps_per_round}.")


@torch.no_grad()
def td_targets(batch: Transitions, online: QFunction, target: QFunction, double: bool) -> Tensor:
    """r + discount · Q_target(s′, a′), [batch].

    DQN lets the target network choose a′, so its upward errors are the ones selected. Double DQN lets the
    online network choose.
    """
    next_values = target(batch.next_observations)
    next_actions = (online(batch.next_observations) if double else next_values).argmax(-1, keepdim=True)
    return batch.rewards + batch.discounts * next_values.gather(-1, next_actions).squeeze(-1)


def train_dqn(env: EnvSource, settings: DQNSettings, seed: int = 0, stop: Stop | None = None) -> Result:
    env, random = make_env(env), np.random.default_rng(seed)
    num_actions = size_of(env.action_space, "actions")
    generator = torch.Generator().manual_seed(seed)
    online = MLP(env.observation_space, settings.hidden, num_actions, torch.relu, generator)
    target, policy = copy.deepcopy(online), greedy(online.scores)
    optimizer = torch.optim.Adam(online.parameters(), fused=True)
    replay = ReplayBuffer(env.observation_space, settings.capacity, settings.discount, settings.lookahead)

    def learn(learning_rate: float) -> None:
        optimizer.param_groups[0]["lr"] = learning_rate
        target.load_state_dict(online.state_dict())
        for _ in range(settings.updates_per_round):
            batch = replay.sample(settings.batch_size, random)
            values = online(batch.observations).gather(-1, batch.actions[:, None]).squeeze(-1)
            loss = functional.mse_loss(values, td_targets(batch, online, target, settings.double))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

    curve, episode_return = [], 0.0
    observation, _ = env.reset(seed=int(random.integers(2**63)))
    for step in range(1, settings.steps + 1):
        progress = (step - 1) / settings.steps
        explore = random.random() < value_at(settings.epsilon, progress)
        action = int(random.integers(num_actions) if explore else policy(np.array([observation]))[0])
        observation = np.array(observation)  # a copy: the environment may reuse its array
        next_observation, reward, terminated, truncated, _ = env.step(action)
        replay.add(observation, action, float(reward), next_observation, terminated, truncated)

        observation, episode_return = next_observation, episode_return + float(reward)
        if terminated or truncated:
            curve.append(CurvePoint(step, episode_return))
            (observation, _), episode_return = env.reset(), 0.0
        if step % settings.steps_per_round == 0 and len(replay):
            learn(value_at(settings.learning_rate, progress))
            if stop and stop(policy, step):
                break
    return Result(online.scores, tuple(curve), step)
