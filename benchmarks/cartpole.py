"""Time to a mean greedy return of 475 on CartPole-v1: this package beside Stable-Baselines3.

    pip install stable-baselines3
    python benchmarks/cartpole.py [--algorithms dqn ppo] [--seeds 0 1 2 3 4]

Both run in this process, on one thread, in turn, under one referee. The clock covers building the learner
and training it, but neither imports nor evaluation. A run that never passes is timed to the end of its budget.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

import gymnasium as gym
import numpy as np
import stable_baselines3 as sb3
import torch
from rich.console import Console
from rich.table import Table
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env

from rlhf.control import CARTPOLE, Policy, Stop, evaluate, train

ENV, TARGET, BEST_RETURN, EPISODES = "CartPole-v1", 475, 500, 100
STOP_AT = 490  # twice running: stopping at the bare target picks lucky checks, which fresh episodes undo
CHECK_EVERY = 256  # steps: one round of the peer's updates, so that it is never stopped late
BUDGETS = {"dqn": 50_000, "ppo": 100_000}

Learner = Callable[[str, int, int, Stop], tuple[Policy, int]]


def ours(algorithm: str, budget: int, seed: int, stop: Stop) -> tuple[Policy, int]:
    settings = CARTPOLE[algorithm]
    result = train(ENV, replace(settings, steps=min(settings.steps, budget)), seed, stop)
    return result.policy, result.steps


def peer(algorithm: str, budget: int, seed: int, stop: Stop) -> tuple[Policy, int]:
    """The settings are those for CartPole-v1 in RL Baselines3 Zoo's hyperparams/dqn.yml and ppo.yml."""
    model: sb3.DQN | sb3.PPO
    if algorithm == "dqn":
        model = sb3.DQN(
            "MlpPolicy",
            make_vec_env(ENV, n_envs=1, seed=seed),
            learning_rate=2.3e-3,
            batch_size=64,
            buffer_size=100_000,
            learning_starts=1000,
            gamma=0.99,
            target_update_interval=10,
            train_freq=256,
            gradient_steps=128,
            exploration_fraction=0.16,
            exploration_final_eps=0.04,
            policy_kwargs={"net_arch": [256, 256]},
            seed=seed,
            device="cpu",
        )
    else:
        model = sb3.PPO(
            "MlpPolicy",
            make_vec_env(ENV, n_envs=8, seed=seed),
            n_steps=32,
            batch_size=256,
            gae_lambda=0.8,
            gamma=0.98,
            n_epochs=20,
            ent_coef=0.0,
            learning_rate=lambda remaining: 1e-3 * remaining,
            clip_range=lambda remaining: 0.2 * remaining,
            seed=seed,
            device="cpu",
        )

    def policy(observations: np.ndarray) -> np.ndarray:
        return model.predict(observations, deterministic=True)[0]

    class AfterUpdates(BaseCallback):
        def _on_rollout_start(self) -> None:
            self.passed = stop(policy, model.num_timesteps)

        def _on_step(self) -> bool:
            return not self.passed

    model.learn(budget, callback=AfterUpdates())
    return policy, model.num_timesteps


LEARNERS: dict[str, Learner] = {"rlhf": ours, "SB3": peer}


def clocks() -> np.ndarray:
    return np.array([time.perf_counter(), time.process_time()])


class Referee:
    """Times a run without the checks, and stops it once the policy is safely past the target."""

    def __init__(self, seed: int) -> None:
        self.envs = gym.make_vec(ENV, EPISODES)
        self.envs.reset(seed=10_000 + seed)
        self.checks, self.started = 0, clocks()
        self.first_pass: float | None = None

    def seconds(self) -> np.ndarray:
        """Wall and CPU seconds of training so far."""
        return clocks() - self.started

    def __call__(self, policy: Policy, steps: int) -> bool:
        if steps // CHECK_EVERY == self.checks:
            return False
        self.checks, paused_at = steps // CHECK_EVERY, self.seconds()
        mean_return = self.mean_return(policy)
        if mean_return >= TARGET and self.first_pass is None:
            self.first_pass = paused_at[0]
        passed = mean_return >= STOP_AT and self.mean_return(policy) >= STOP_AT
        self.started = clocks() - paused_at
        return passed

    def mean_return(self, policy: Policy) -> float:
        """Exact if it is at least the target. Every step pays 1, so a miss is known early."""
        observations, _ = self.envs.reset()
        returns = np.full(EPISODES, BEST_RETURN)
        for step in range(1, BEST_RETURN):
            observations, _, fell, _, _ = self.envs.step(policy(observations))
            returns[fell] = np.minimum(returns[fell], step)
            if returns.mean() < TARGET:
                break
        return returns.mean()


@dataclass(frozen=True)
class Run:
    steps: int
    final_return: float  # on episodes that played no part in the decision to stop
    wall_seconds: float
    cpu_seconds: float
    first_pass_seconds: float  # wall time to the first check at the bare target, lucky or not


def measure(learner: Learner, algorithm: str, seed: int) -> Run:
    referee = Referee(seed)
    policy, steps = learner(algorithm, BUDGETS[algorithm], seed, referee)
    wall, cpu = referee.seconds()
    final_return = evaluate(ENV, policy, EPISODES, seed=20_000 + seed).mean()
    return Run(steps, final_return, wall, cpu, referee.first_pass or wall)


def compare(algorithm: str, seeds: list[int], console: Console) -> None:
    for learner in LEARNERS.values():  # pays for the imports that a first update sets off
        learner(algorithm, 1500, 0, lambda policy, steps: False)
    runs: dict[str, list[Run]] = {name: [] for name in LEARNERS}
    table = Table("seed", "library", "steps", "return", "wall s", "CPU s", "first pass s", title=algorithm.upper())
    for turn, seed in enumerate(seeds):
        for name in reversed(LEARNERS) if turn % 2 else LEARNERS:
            console.print(f"{algorithm}, seed {seed}: {name}", style="dim")
            run = measure(LEARNERS[name], algorithm, seed)
            runs[name].append(run)
            seconds = f"{run.wall_seconds:.2f}", f"{run.cpu_seconds:.2f}", f"{run.first_pass_seconds:.2f}"
            table.add_row(str(seed), name, f"{run.steps:,}", f"{run.final_return:.1f}", *seconds)
    console.print(table)

    summary = Table("", *LEARNERS, "ratio")
    solved = [sum(run.final_return >= TARGET for run in runs[name]) for name in LEARNERS]
    summary.add_row(f"seeds at {TARGET}", *(f"{count} of {len(seeds)}" for count in solved))
    for average in (statistics.median, statistics.mean):
        for field in ("steps", "wall_seconds", "cpu_seconds", "first_pass_seconds"):
            mine, theirs = (average(getattr(run, field) for run in runs[name]) for name in LEARNERS)
            label = f"{average.__name__} {field.replace('_', ' ')}"
            summary.add_row(label, f"{mine:,.2f}", f"{theirs:,.2f}", f"{mine / theirs:.3f}")
    console.print(summary)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--algorithms", nargs="+", choices=list(BUDGETS), default=list(BUDGETS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2, 3, 4])
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    console = Console()
    console.print(f"torch {torch.__version__}, Gymnasium {gym.__version__}, SB3 {sb3.__version__}")
    for algorithm in arguments.algorithms:
        compare(algorithm, arguments.seeds, console)


if __name__ == "__main__":
    main()
