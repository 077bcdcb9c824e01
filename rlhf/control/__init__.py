"""Classic reinforcement learning: exact solvers, value learners, and policy gradients on the shared loop."""

from rlhf.control.dqn import DQNSettings
from rlhf.control.evaluation import evaluate, stop_at_return
from rlhf.control.gridworld import GridWorld
from rlhf.control.mdp import FiniteMDP, MDPEnv, Outcome, three_state_mdp
from rlhf.control.plots import plot_learning_curves, plot_values
from rlhf.control.policy_gradient import PolicyGradientSettings, control_preset
from rlhf.control.q_learning import QLearningSettings
from rlhf.control.recipes import CARTPOLE, GRID_WORLD, Settings, train
from rlhf.control.result import Policy, Result, Stop
from rlhf.control.schedule import Decay
from rlhf.control.solvers import (
    action_values,
    discounted_returns,
    finite_horizon_values,
    greedy_policy,
    greedy_values,
    policy_evaluation,
    policy_iteration,
    q_value_iteration,
    value_iteration,
)
from rlhf.control.text_gridworld import TextGridWorld

__all__ = [
    "CARTPOLE",
    "GRID_WORLD",
    "DQNSettings",
    "Decay",
    "FiniteMDP",
    "GridWorld",
    "MDPEnv",
    "Outcome",
    "Policy",
    "PolicyGradientSettings",
    "QLearningSettings",
    "Result",
    "Settings",
    "Stop",
    "TextGridWorld",
    "action_values",
    "control_preset",
    "discounted_returns",
    "evaluate",
    "finite_horizon_values",
    "greedy_policy",
    "greedy_values",
    "plot_learning_curves",
    "plot_values",
    "policy_evaluation",
    "policy_iteration",
    "q_value_iteration",
    "stop_at_return",
    "three_state_mdp",
    "train",
    "value_iteration",
]
