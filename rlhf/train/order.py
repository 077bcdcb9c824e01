"""The order of the data, as a function of the seed and the position, so that a resume needs no saved state."""

from functools import lru_cache

import numpy as np


@lru_cache(maxsize=4)
def shuffled(count: int, seed: int, epoch: int) -> list[int]:
    return np.random.default_rng([seed, epoch, count]).permutation(count).tolist()


def stream(count: int, seed: int, span: range) -> list[int]:
    """A stretch of the endless sequence in which each epoch holds every item once."""
    return [shuffled(count, seed, position // count)[position % count] for position in span]
