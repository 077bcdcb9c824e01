"""The decode step of static shape, and what a CUDA graph needs of it."""

import sys
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from rlhf.generation import Sampler
from rlhf.generation.decoder import Capacity, Decoder, Kernels
from rlhf.generation.requests import Request, SamplingParams
from rlhf.generation.scheduler import Scheduler
from rlhf.kernels import cuda_graphs
from rlhf.models import Compute, Policy
from rlhf.models.memory import Memory
from tests import tiny

ON_GPU = tiny.DEVICE.type == "cuda"
WAITING = ("_local_scalar_dense", "is_nonzero", "nonzero", "equal", "allclose", "masked_select", "unique", "lift_fresh")
PROMPTS = [(5, 6, 7)] * 3 + [(5, 6, 9, 9, 9), (8,) * 15]


def ids(sampler):
    return [each.ids for each in sampler.sample(PROMPTS, range(len(PROMPTS)), max_new_tokens=12)]


@pytest.mark.parametrize("family", ["gemma2", "gpt2"])
def test_the_static_step_with_triton_samples_what_the_plain_one_does(model, family):
    pytest.importorskip("triton")
    from rlhf.kernels.triton_attention import paged_attention

    policy = Policy.load(model(family, stops=list(range(30))), tiny.compute(), lora_rank=4)
    static, plain = Sampler(policy), Sampler(policy)
    plain.kernels, static.kernels.paged_attention = Kernels(), paged_attention
    for _ in range(2):  # on a GPU, the second round replays the first one's graphs
        assert ids(static) == ids(plain) and len(set(map(len, ids(plain)))) > 2
        tiny.disturb(policy.weights.trainable)
    assert bool(static.kernels.graphs) == ON_GPU and not policy.backbone.switched_off


def test_without_triton_decoding_goes_on_in_plain_pytorch(model, monkeypatch):
    said = []
    policy = Policy.load(model(), tiny.compute(say=said.append))
    expected = ids(Sampler(policy))
    monkeypatch.setattr(Compute, "on_gpu", True)
    monkeypatch.setitem(sys.modules, "rlhf.kernels.triton_attention", None)
    sampler = Sampler(policy)
    assert len(said) == 1 and said[0].startswith("Triton attention is off")
    assert sampler.paged and ids(sampler) == expected


class Recording(TorchDispatchMode):
    """What a graph would hold: each operation with its scalars and shapes, and the addresses of older tensors."""

    def __init__(self):
        super().__init__()
        self.operations, self.made = [], {}

    def note(self, name, arguments):
        def described(value):
            if not isinstance(value, torch.Tensor):
                return value
            storage = value.untyped_storage().data_ptr()
            return "new" if storage in self.made else storage, value.shape, value.stride(), value.storage_offset()

        self.operations.append((name, repr(tree_map(described, arguments))))

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.note(operator.__name__, (args, kwargs))
        masks = [each for each in tree_leaves(args[1:2]) if getattr(each, "dtype", None) == torch.bool]
        assert not (operator.__name__.startswith(WAITING) or (operator.__name__.startswith("index") and masks))
        given = {each.untyped_storage().data_ptr() for each in tree_leaves((args, kwargs)) if torch.is_tensor(each)}
        result = operator(*args, **kwargs or {})
        for each in filter(torch.is_tensor, tree_leaves(result)):
            if each.untyped_storage().data_ptr() not in given:
                self.made[each.untyped_storage().data_ptr()] = each  # kept, so that no address is used twice
        return result


@pytest.mark.parametrize(
    ("family", "precision", "lora_rank", "folded"),
    [
        *((family, "bf16", 4, True) for family in tiny.FAST),
        *(("qwen2", precision, rank, False) for precision in ("fp32", "bf16") for rank in (0, 4, None)),
    ],
)
def test_the_decode_step_could_be_captured(model, family, precision, lora_rank, folded, monkeypatch):
    monkeypatch.setattr(Memory, "can_fold", lambda self, size: folded)
    policy = Policy.load(model(family), Compute(precision=precision), lora_rank=lora_rank)
    recordings = []

    def paged_attention(layer, queries, keys, values, **tensors):
        recordings[-1].note(layer, (queries, keys, values, tensors))
        return queries.clone()

    def replay(step, size):
        recordings.append(Recording())
        with recordings[-1], monkeypatch.context() as patch:
            for name in ("tolist", "numpy"):  # these read a CPU tensor with no operation
                patch.setattr(torch.Tensor, name, None, raising=False)
            step(size)

    params, kernels = SamplingParams(0.7, frozenset(), keeps_states=True), Kernels(paged_attention, lambda: replay)
    scheduler = Scheduler(Decoder(policy, Capacity(20, 200, 40, 20), params, kernels))
    for count in (3, 5):  # other sequences in other rows and slots, after an update
        for seed in range(count):
            scheduler.add(Request(tuple(np.arange(5, 7 + count).tolist()), seed, 3))
        while scheduler.busy:
            scheduler.step()
        tiny.disturb(policy.weights.trainable)
    assert len(recordings) == 4 and len(recordings[0].operations) > 100
    assert all(each.operations == recordings[1].operations for each in recordings[2:])


@pytest.mark.parametrize("fault", [None, "waits", "cannot be captured"])
def test_each_call_of_the_graphs_takes_exactly_one_step_whatever_fails(fault, monkeypatch):
    taken, failures, state = [], [], {"now": "running"}

    class Graph:
        pool = object

        def replay(self):
            taken.append((self.size, "replayed"))

    @contextmanager
    def during(now, graph=None):
        state.update(now=now, graph=graph)
        try:
            yield
        finally:
            state["now"] = "running"

    def step(size):
        if (state["now"], fault) in (("watched", "waits"), ("captured", "cannot be captured")):
            raise RuntimeError(fault)
        if state["now"] == "captured":
            state["graph"].size = size
        else:
            taken.append((size, "run"))

    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    monkeypatch.setattr(torch.cuda, "graph", lambda graph, **options: during("captured", graph))
    monkeypatch.setattr(cuda_graphs, "_refusing_to_wait", lambda: during("watched"))
    graphs, sizes = cuda_graphs.Graphs(failures.append), [32, 32, 32, 16, 16, 32, 16]
    for size in sizes:
        graphs(step, size)
    assert [size for size, _ in taken] == sizes and len(failures) == bool(fault)
    assert sum(how == "replayed" for _, how in taken) == (0 if fault else 3)
