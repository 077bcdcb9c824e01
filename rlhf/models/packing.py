"""Many sequences as one row without padding, in which each shared prefix stands once.

In sorted order, a sequence shares its longest prefix with the one before it. So each adds only its own
ending to the row, and system prompts, prompts and repeated completions are shared without being named.
"""

from collections.abc import Sequence
from itertools import chain, pairwise

import numpy as np

from rlhf.data.examples import Ids, shared_length
from rlhf.kernels.tree_attention import Branch


def packed_length(sequences: Sequence[Ids]) -> int:
    return sum(len(ids) - shared_length(before, ids) for before, ids in pairwise([(), *sorted(sequences)]))


class PrefixTree:
    """`paths[i][t]` is the place in the row of sequence i's token t. `branches` make up the row, in order."""

    def __init__(self, sequences: Sequence[Ids]) -> None:
        path = np.empty(0, np.int64)
        self.paths = [path] * len(sequences)
        self.branches: list[Branch] = []
        endings, size = [], 0
        before: Ids = ()
        for index in sorted(range(len(sequences)), key=sequences.__getitem__):
            ids = sequences[index]
            if ids != before:  # in sorted order, a sequence is never a mere prefix of the one before it
                endings.append(ending := ids[shared_length(before, ids) :])
                path = np.concatenate([path[: len(ids) - len(ending)], size + np.arange(len(ending))])
                self.branches.append(Branch(path, len(ending)))
                before, size = ids, size + len(ending)
            self.paths[index] = path
        self.tokens = np.fromiter(chain.from_iterable(endings), np.int64, size)
        self.positions = np.concatenate([np.arange(len(each.path))[-each.queries :] for each in self.branches])
