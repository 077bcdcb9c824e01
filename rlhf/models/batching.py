"""Cuts work into micro-batches by a token budget, keeping sequences that share a prefix together."""

import math
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from rlhf.data.examples import Ids, shared_length
from rlhf.distributed.cluster import Cluster
from rlhf.models.packing import packed_length


def micro_batches(
    items: Sequence[Sequence[Ids]], budget: int, *, shares_prefixes: bool, cluster: Cluster
) -> list[list[int]]:
    """This process's items, by position. An item is the sequences that must go through one pass.

    Which process takes an item does not depend on the budget, since each may lower its own.
    """
    if not shares_prefixes:
        return _padded(items, cluster.share([sum(map(len, item)) for item in items]), budget)
    tree = _SortedItems(items)
    branches = tree.branches(range(len(items)), tree.tokens(range(len(items))) / cluster.size)
    mine = [branches[position] for position in cluster.share([tree.tokens(branch) for branch in branches])]
    batches: list[list[int]] = []
    room = 0
    for piece in (piece for branch in mine for piece in tree.branches(branch, budget)):
        if tree.tokens(piece) > room:
            batches.append([])
            room = budget
        batches[-1] += [tree.order[position] for position in piece]
        room -= tree.tokens(piece)
    return batches


class _SortedItems:
    """The items in sorted order, where a branch of their prefix tree is a range."""

    def __init__(self, items: Sequence[Sequence[Ids]]) -> None:
        self.order = sorted(range(len(items)), key=lambda index: items[index][0])
        firsts = [(), *(items[index][0] for index in self.order)]
        self._shared = np.array([shared_length(before, ids) for before, ids in pairwise(firsts)])
        self._sizes = np.array([packed_length(items[index]) for index in self.order])
        self._added = np.cumsum([0, *(self._sizes - self._shared)])

    def tokens(self, branch: range) -> int:
        if not branch:
            return 0
        return int(self._shared[branch.start] + self._added[branch.stop] - self._added[branch.start])

    def branches(self, whole: range, limit: float) -> list[range]:
        """Cuts where neighbours share least, until each branch is within the limit."""
        done, pending = [], [whole] if whole else []
        while pending:
            branch = pending.pop()
            # A prompt beyond the limit still takes some replies along, or it would run once for each.
            longest = self._sizes[branch.start : branch.stop].max()
            if len(branch) == 1 or self.tokens(branch) <= (limit if longest <= limit else longest + limit / 2):
                done.append(branch)
                continue
            shared = self._shared[branch.start + 1 : branch.stop]
            cuts = 1 + np.flatnonzero(shared == shared.min())
            # Halving work for three passes would make four, and each pass has a fixed cost.
            passes, added = math.ceil(self.tokens(branch) / limit), self._added[branch.start : branch.stop + 1]
            aim = added[0] + (added[-1] - added[0]) * (passes // 2) / passes
            cut = int(cuts[np.abs(added[cuts] - aim).argmin()])
            pending += [branch[cut:], branch[:cut]]
        return done


def _padded(items: Sequence[Sequence[Ids]], mine: list[int], budget: int) -> list[list[int]]:
    """Longest first, so that little is padded."""
    batches: list[list[int]] = []
    rows = width = 0
    for index in sorted(mine, key=lambda index: -max(map(len, items[index]))):
        rows, length = rows + len(items[index]), max(map(len, items[index]))
        if not batches or rows * width > budget or length < 0.7 * width - 16:
            batches.append([])
            rows, width = len(items[index]), length
        batches[-1].append(index)
    return batches
