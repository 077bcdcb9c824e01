"""A small policy and critic, in the form that the online loop trains."""

from collections.abc import Sequence

import gymnasium as gym
import numpy as np
import torch

from rlhf.control.environments import size_of
from rlhf.control.network import MLP
from rlhf.control.trajectories import Trajectory
from rlhf.train.experience import Decisions


class ActorCritic:
    """Two separate networks, so that the scale of the returns cannot drown the policy's gradient."""

    def __init__(self, env: gym.Env, hidden: Sequence[int], with_critic: bool, seed: int) -> None:
        generator = torch.Generator().manual_seed(seed)
        space, num_actions = env.observation_space, size_of(env.action_space, "actions")
        # With ReLU, PPO kept losing CartPole again after it had solved it.
        self.actor = MLP(space, hidden, num_actions, torch.tanh, generator)
        self.critic = MLP(space, hidden, 1, torch.tanh, generator) if with_critic else None

    def sample(self, observations: np.ndarray, random: np.random.Generator) -> np.ndarray:
        """Actions [batch]. The largest of logits plus Gumbel noise is a draw from their softmax."""
        logits = self.actor.scores(observations)
        return (logits + random.gumbel(size=logits.shape)).argmax(-1)

    def final_value(self, trajectory: Trajectory) -> float:
        """What the rest of the episode would have paid: nothing after termination, a guess after a cut."""
        if trajectory.terminated or self.critic is None:
            return 0.0
        return self.critic.scores(trajectory.observations[-1:]).item()

    def micro_batches(self, traces: Sequence[Trajectory]) -> list[range]:
        return [range(len(traces))]

    def evaluate(self, traces: Sequence[Trajectory], *, entropies: bool) -> Decisions:
        observations = torch.from_numpy(np.concatenate([trace.observations[:-1] for trace in traces]))
        actions = torch.from_numpy(np.concatenate([trace.actions for trace in traces]))
        logprobs, zeros = self.actor(observations).log_softmax(-1), torch.zeros(len(actions))
        return Decisions(
            logprobs=logprobs.gather(-1, actions[:, None]).squeeze(-1),
            entropies=-(logprobs.exp() * logprobs).sum(-1) if entropies else zeros,
            values=zeros if self.critic is None else self.critic(observations).squeeze(-1),
        )
