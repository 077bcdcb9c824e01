"""Gymnasium episodes for the online loop: a row is an episode and a column is an action."""

from functools import partial

import numpy as np
import torch

from rlhf.control.actor_critic import ActorCritic
from rlhf.control.environments import EnvSource, make_env
from rlhf.control.result import CurvePoint
from rlhf.control.trajectories import Trajectory, play
from rlhf.train.experience import Draw, Experience


class Collector:
    """Plays `groups` × `group_size` episodes a draw, each of at most `horizon` steps.

    A group shares a reset seed, as a language model's group shares a prompt.
    """

    def __init__(
        self, env: EnvSource, agent: ActorCritic, *, groups: int, group_size: int, horizon: int, seed: int
    ) -> None:
        self.agent, self.horizon, self.seed = agent, horizon, seed
        self.groups = np.repeat(np.arange(groups), group_size)
        self.envs = [make_env(env) for _ in self.groups]
        self.steps = 0
        self.curve: list[CurvePoint] = []

    def collect(self, draw: int) -> Draw[Trajectory]:
        random = np.random.default_rng([self.seed, draw])
        seeds = random.integers(2**63, size=len(self.envs))[self.groups].tolist()
        trajectories = play(self.envs, seeds, partial(self.agent.sample, random=random), self.horizon)
        lengths = [len(trajectory.actions) for trajectory in trajectories]
        self.steps += sum(lengths)
        self.curve += [CurvePoint(self.steps, float(trajectory.rewards.sum())) for trajectory in trajectories]

        with torch.no_grad():
            decisions = self.agent.evaluate(trajectories, entropies=False)
        logprobs, values = decisions.logprobs.split(lengths), decisions.values.split(lengths)
        episodes = [
            Experience(
                trace=trajectory,
                group=int(self.groups[row]),
                logprobs=logprobs[row],
                reference_logprobs=logprobs[row],
                values=values[row],
                rewards=torch.from_numpy(trajectory.rewards).float(),
                final_value=self.agent.final_value(trajectory),
            )
            for row, trajectory in enumerate(trajectories)
        ]
        return Draw(episodes, metrics={})
