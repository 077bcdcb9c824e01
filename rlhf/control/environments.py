"""How the learners are told which environment to use."""

import copy

import gymnasium as gym

from rlhf.errors import UserError

EnvSource = str | gym.Env
"""A Gymnasium id, or an environment to copy. The caller's own instance is never stepped."""


def make_env(source: EnvSource) -> gym.Env:
    """A new environment, whose actions are numbered from zero."""
    if not isinstance(source, str | gym.Env):
        raise UserError(f"Expected a Gymnasium id or an environment instance, not {source!r}.")
    try:
        env = gym.make(source) if isinstance(source, str) else copy.deepcopy(source)
    except gym.error.Error as error:
        raise UserError(f"Cannot make the environment {source!r}: {error}") from error
    size_of(env.action_space, "actions")
    return env


def size_of(space: gym.Space, what: str) -> int:
    """The number of elements of a space that must be discrete."""
    if not isinstance(space, gym.spaces.Discrete) or space.start != 0:
        raise UserError(f"This needs Discrete {what} that start at 0, but the environment has {space}.")
    return int(space.n)
