from hypothesis import given
from hypothesis import strategies as st

from rlhf.distributed.cluster import Cluster
from rlhf.models.batching import micro_batches
from rlhf.models.packing import packed_length

sequences = st.lists(st.integers(0, 2), min_size=1, max_size=12).map(tuple)


def process(rank, size):
    cluster = Cluster()
    cluster.rank, cluster.size = rank, size
    return cluster


@given(st.lists(st.lists(sequences, min_size=1, max_size=3), max_size=20), st.booleans(), st.integers(1, 3), st.data())
def test_every_item_runs_once_whatever_each_process_has_for_a_budget(items, shares, size, data):
    taken = [
        index
        for rank in range(size)
        for batch in micro_batches(
            items, data.draw(st.integers(1, 40)), shares_prefixes=shares, cluster=process(rank, size)
        )
        for index in batch
    ]
    assert sorted(taken) == list(range(len(items)))


@given(st.lists(sequences, max_size=40), st.integers(12, 40))
def test_micro_batches_stay_within_the_budget(rows, budget):
    items = [[ids] for ids in rows]
    for batch in micro_batches(items, budget, shares_prefixes=True, cluster=Cluster()):
        assert packed_length([rows[index] for index in batch]) <= budget
    for batch in micro_batches(items, budget, shares_prefixes=False, cluster=Cluster()):
        assert len(batch) * max(len(rows[index]) for index in batch) <= budget


def test_a_prompts_replies_stay_together_and_processes_get_even_work():
    items = [[(prompt,) * 50 + (100 + reply,) * 10] for prompt in range(4) for reply in range(5)]
    for rank in range(2):
        batches = micro_batches(items, 150, shares_prefixes=True, cluster=process(rank, 2))
        assert [(len(batch), len({index // 5 for index in batch})) for batch in batches] == [(5, 1), (5, 1)]


def test_work_for_three_passes_takes_three():
    items = [[(first,) * 10] for first in range(24)]
    assert [len(batch) for batch in micro_batches(items, 100, shares_prefixes=True, cluster=process(0, 1))] == [8] * 3
