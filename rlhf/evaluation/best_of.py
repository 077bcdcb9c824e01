"""What drawing n completions and keeping the best would give, estimated without bias from k >= n."""

import math
from dataclasses import dataclass

import numpy as np
import scipy

from rlhf.evaluation.estimates import Array, Estimate, mean, ratio, share


@dataclass(frozen=True)
class BestOfN:
    n: int
    kl: float  # an upper bound, ln n - (n - 1) / n (Beirami et al., arXiv 2401.01879)
    reward: Estimate
    judge: Estimate  # of the completion that the reward picked


def best_of_n(rewards: Array, judgements: Array) -> list[BestOfN]:
    """The curve for n up to k, over the prompts whose k completions [prompts, k] all have a reward."""
    complete = np.isfinite(rewards).all(axis=1)
    if not complete.any():
        return []
    rewards, judgements = rewards[complete], judgements[complete]
    below = scipy.stats.rankdata(rewards, "min", axis=1) - 1
    up_to = scipy.stats.rankdata(rewards, "max", axis=1)
    k = rewards.shape[1]
    curve = []
    for n in _draws(k):
        # The chance that the best of n has this reward, split evenly among the completions that tie on it.
        picked = (
            (scipy.special.comb(up_to, n) - scipy.special.comb(below, n)) / scipy.special.comb(k, n) / (up_to - below)
        )
        reward, judge = (mean((picked * scores).sum(axis=1)) for scores in (rewards, judgements))
        curve.append(BestOfN(n, math.log(n) - (n - 1) / n, reward, judge))
    return curve


def pass_at_k(passed: Array) -> dict[int, Estimate]:
    """The chance that one of k completions passes, 1 - C(failed, k) / C(scored, k), from 0s and 1s.

    A prompt with fewer than k scored completions is left out at that k.
    """
    failed, scored = (passed == 0).sum(axis=1), np.isfinite(passed).sum(axis=1)
    return {
        k: share(1 - ratio(scipy.special.comb(failed, k), scipy.special.comb(scored, k)))
        for k in _draws(passed.shape[1])
    }


def _draws(most: int) -> list[int]:
    return sorted({2**power for power in range(most.bit_length())} | {most})
