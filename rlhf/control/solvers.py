"""Exact answers for a known MDP, by dynamic programming.

Values are [states] and Q-values [states, actions]. A terminal state is worth 0; an unavailable action is
worth −inf, so that no maximum picks it.
"""

from collections.abc import Callable, Sequence

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import spsolve

from rlhf.control.mdp import FiniteMDP
from rlhf.control.validation import check_counts, check_fractions, check_positive
from rlhf.errors import UserError


def discounted_returns(rewards: Sequence[float] | np.ndarray, discount: float) -> np.ndarray:
    """G[t] = r[t] + discount · G[t + 1] for one episode's `rewards` [time]."""
    check_fractions(discount=discount)
    returns = np.array(rewards, dtype=np.float64)
    for time in reversed(range(len(returns) - 1)):
        returns[time] += discount * returns[time + 1]
    return returns


def action_values(mdp: FiniteMDP, values: np.ndarray, discount: float) -> np.ndarray:
    """The Bellman backup: Q(s, a) = E[r + discount · V(s′)]."""
    check_fractions(discount=discount)
    expected = (mdp.probabilities * (mdp.rewards + discount * values[mdp.next_states])).sum(-1)
    return np.where(mdp.available, expected, -np.inf)


def greedy_values(q_values: np.ndarray) -> np.ndarray:
    """V(s) = max Q(s, ·), and 0 where no action is available."""
    best = q_values.max(-1)
    return np.where(np.isneginf(best), 0.0, best)


def greedy_policy(q_values: np.ndarray) -> np.ndarray:
    """The best action [states] of each state; the first of them on a tie."""
    return q_values.argmax(-1)


def policy_evaluation(mdp: FiniteMDP, policy: np.ndarray, discount: float) -> np.ndarray:
    """Solve V = r + discount · P V for `policy`: actions [states], or probabilities [states, actions]."""
    _check_contracts(discount)
    weights = _action_probabilities(mdp, np.asarray(policy))[..., None] * mdp.probabilities
    origins = np.indices(weights.shape)[0]
    entries = weights.ravel(), (origins.ravel(), mdp.next_states.ravel())
    transitions = sparse.csc_array(entries, shape=(mdp.num_states, mdp.num_states))  # repeats are summed
    system = sparse.eye_array(mdp.num_states, format="csc") - discount * transitions
    return spsolve(system, (weights * mdp.rewards).sum((1, 2)))


def value_iteration(mdp: FiniteMDP, discount: float, tolerance: float = 1e-10) -> np.ndarray:
    """V*, to within `tolerance`, by repeating V ← max Q."""

    def backup(values: np.ndarray) -> np.ndarray:
        return greedy_values(action_values(mdp, values, discount))

    return _fixed_point(backup, np.zeros(mdp.num_states), discount, tolerance)


def finite_horizon_values(mdp: FiniteMDP, steps: int, discount: float = 1.0) -> np.ndarray:
    """V* when only `steps` steps remain: that many rounds of value iteration."""
    check_counts(steps=steps)
    values = np.zeros(mdp.num_states)
    for _ in range(steps):
        values = greedy_values(action_values(mdp, values, discount))
    return values


def q_value_iteration(mdp: FiniteMDP, discount: float, tolerance: float = 1e-10) -> np.ndarray:
    """Q*, to within `tolerance`, by repeating Q ← E[r + discount · max Q(s′, ·)]."""

    def backup(q_values: np.ndarray) -> np.ndarray:
        return action_values(mdp, greedy_values(q_values), discount)

    return _fixed_point(backup, np.where(mdp.available, 0.0, -np.inf), discount, tolerance)


def policy_iteration(mdp: FiniteMDP, discount: float) -> np.ndarray:
    """An optimal policy [states], by evaluating and improving in turn."""
    policy, states = mdp.available.argmax(-1), np.arange(mdp.num_states)
    while True:
        values = policy_evaluation(mdp, policy, discount)
        q_values = action_values(mdp, values, discount)
        # Without a margin, rounding can swap two equally good actions for ever.
        improvable = q_values.max(-1) > q_values[states, policy] + 1e-12 * abs(values).max()
        if not improvable.any():
            return policy
        policy = np.where(improvable, greedy_policy(q_values), policy)


def _fixed_point(
    backup: Callable[[np.ndarray], np.ndarray], table: np.ndarray, discount: float, tolerance: float
) -> np.ndarray:
    _check_contracts(discount)
    check_positive(tolerance=tolerance)
    finite, change = np.isfinite(table), np.inf
    while True:
        previous, table = table, backup(table)
        # A backup shrinks the change by `discount` at least; saying so ends the loop despite rounding.
        change = min(abs(table[finite] - previous[finite]).max(initial=0.0), change)
        if discount * change <= tolerance * (1 - discount):  # bounds the distance still to go
            return table
        change *= discount


def _check_contracts(discount: float) -> None:
    if not 0 <= discount < 1:
        raise UserError(f"discount must be at least 0 and below 1 for values to be finite, not {discount!r}.")


def _action_probabilities(mdp: FiniteMDP, policy: np.ndarray) -> np.ndarray:
    if policy.shape == (mdp.num_states,):
        policy = policy[:, None] == np.arange(mdp.num_actions)
    if policy.shape != mdp.available.shape:
        raise UserError(f"A policy has shape ({mdp.num_states},) or {mdp.available.shape}: {policy.shape}.")
    valid = (policy >= 0).all(-1) & np.isclose(policy.sum(-1), 1) & ~(policy * ~mdp.available).any(-1)
    if len(invalid := np.flatnonzero(~valid & ~mdp.terminal)):
        raise UserError(f"The policy is not a distribution over the available actions of state {invalid[0]}.")
    return policy
