"""Every form of attention against one sequence at a time, written out."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rlhf.kernels import private, tree_attention
from rlhf.kernels.attention import Layer
from rlhf.kernels.paged_attention import GroupedAttention
from rlhf.kernels.tree_attention import BlockAttention, FlashAttention
from rlhf.models.packing import PrefixTree
from tests import without_a_gpu
from tests.tiny import DEVICE

ON_GPU = DEVICE.type == "cuda"
HEADS, REPEATS, SIZE = 2, 3, 8
sequences = st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=20).map(tuple), min_size=1, max_size=9)
windows = st.sampled_from([None, 1, 6])


def states(tokens, size=SIZE, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    made = [torch.randn(tokens, HEADS, width, generator=generator) for width in (REPEATS * size, size, size)]
    return [each.to(DEVICE, dtype) for each in made]


def alone(layer, query, keys, values):
    """One token's [heads, features], given the keys and values up to and including its own."""
    keys, values = (each[-(layer.window or 0) :].float() for each in (keys, values))
    scores = torch.einsum("hrs,ths->hrt", query.float().unflatten(1, (REPEATS, -1)), keys) * layer.scaling
    scores = (scores / layer.softcap).tanh() * layer.softcap if layer.softcap else scores
    return torch.einsum("hrt,ths->hrs", scores.softmax(-1), values).flatten(1)


def assert_attends_over_the_tree(form, rows, layer, dtype=torch.float32):
    tree = PrefixTree(rows)
    queries, keys, values = inputs = [each.requires_grad_() for each in states(len(tree.tokens), dtype=dtype)]
    paths = {path[end - 1]: path[:end] for path in tree.paths for end in range(1, len(path) + 1)}
    expected = torch.stack([alone(layer, queries[at], keys[path], values[path]) for at, path in sorted(paths.items())])
    results = form(tree.branches, DEVICE)(layer, *inputs).float(), expected
    ours, theirs = ((each, torch.autograd.grad(each.sin().sum(), inputs)) for each in results)
    torch.testing.assert_close(
        ours, theirs, atol=1e-4 if dtype == torch.float32 else 0.2, rtol=0.05 * (dtype != torch.float32)
    )


@given(sequences, windows, st.sampled_from([None, 0.7]), st.sampled_from([4, 1024]))
def test_blocks_attend_over_a_prefix_tree(rows, window, softcap, long):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tree_attention, "PLAIN_KEYS", long)
        patch.setattr(tree_attention, "_RUN", 5)
        assert_attends_over_the_tree(BlockAttention, rows, Layer(0, 0.4, softcap, window))


@given(sequences, windows)
def test_flash_attention_attends_over_a_prefix_tree(rows, window):
    with pytest.MonkeyPatch.context() as patch:
        if not ON_GPU:
            patch.setattr(private, "flash_attention", without_a_gpu.flash_attention)
        dtype = torch.bfloat16 if ON_GPU else torch.float32
        assert_attends_over_the_tree(FlashAttention, rows, Layer(0, 0.4, None, window), dtype)


def paged(prompts, news, size=SIZE, dtype=torch.float32):
    """A cache in which the slots are shuffled, and those that nobody wrote hold NaN."""
    random, tree = np.random.default_rng(0), PrefixTree(prompts)
    starts, count = np.array([*map(len, prompts)]), len(prompts)
    positions, width = starts + news[:count], max(map(len, prompts)) + 100
    slots, rows = random.permutation(len(tree.tokens) + count * width), random.permutation(count)
    table = slots[len(tree.tokens) :].reshape(count, width).astype(np.int32)
    for row, path in zip(rows, tree.paths, strict=True):
        table[row, : len(path)] = slots[path]
    listed = [table[row, : position + 1] for row, position in zip(rows, positions, strict=True)]
    queries, keys, values = states(len(slots), size, dtype)
    unwritten = np.setdiff1d(slots, np.concatenate(listed))
    keys[unwritten] = values[unwritten] = torch.nan
    return (queries[:count], keys, values), (table, rows, starts, positions), listed


@given(sequences, st.integers(1, 9), st.data(), windows, st.sampled_from([None, 0.7]))
def test_groups_attend_through_the_table(prompts, copies, data, window, softcap):
    prompts = data.draw(st.permutations([*prompts, *[prompts[0] * 30] * copies]))
    news = np.array(data.draw(st.lists(st.integers(0, 20), min_size=len(prompts), max_size=len(prompts))))
    ((queries, keys, values), plan, listed), layer = paged(prompts, news), Layer(0, 0.4, softcap, window)
    expected = [alone(layer, query, keys[slots], values[slots]) for query, slots in zip(queries, listed, strict=True)]
    ours = GroupedAttention(*plan, DEVICE)(layer, queries, keys, values)
    torch.testing.assert_close(ours, torch.stack(expected), atol=1e-4, rtol=0)


# The interpreter's bf16 arithmetic is garbage.
@pytest.mark.parametrize("dtype", [torch.float32, *[torch.bfloat16] * ON_GPU])
@pytest.mark.parametrize(("size", "window", "softcap"), [(8, None, None), (24, 70, 0.7), (128, 1, None)])
def test_the_triton_kernel_equals_its_plain_form(size, window, softcap, dtype):
    pytest.importorskip("triton")
    from rlhf.kernels.triton_attention import paged_attention

    inputs, plan, _ = paged([(1,) * 70, (1,) * 70, (1, 1, 2), (3,)], np.array([0, 90, 60, 0]), size, dtype)
    layer, (table, rows, _, positions) = Layer(0, size**-0.5, softcap, window), map(torch.from_numpy, plan)
    ours = paged_attention(layer, *inputs, table.to(DEVICE), rows.to(DEVICE), positions.to(DEVICE))
    expected = GroupedAttention(*plan, DEVICE)(layer, *(each.float() for each in inputs))
    torch.testing.assert_close(ours.float(), expected, atol=1e-5 if dtype == torch.float32 else 0.03, rtol=0)


COMPILE = """
import json, torch, triton
from triton.backends.compiler import GPUTarget
from rlhf.kernels.attention import Layer
from rlhf.kernels.triton_attention import attend, constants

for kind, heads, repeats, size, softcap in [("bf16", 4, 7, 128, 0), ("bf16", 4, 2, 256, 50), ("fp32", 3, 3, 64, 0)]:
    keys = torch.empty(1, heads, size, dtype=torch.bfloat16 if kind == "bf16" else torch.float32)
    fixed = constants(Layer(0, 1.0, softcap, None), torch.empty(1, heads, repeats * size), keys)
    kinds = [f"*{kind}"] * 4 + ["*i32", "*i64", "*i64", "i32", "i32", "fp32"] + ["constexpr"] * len(fixed)
    aligned = {(index,): [["tt.divisibility", 16]] for index in range(7)}
    source = triton.compiler.ASTSource(attend, dict(zip(attend.arg_names, kinds, strict=True)), fixed, aligned)
    kernel = triton.compile(source, target=GPUTarget("cuda", 90, 32))
    print(json.dumps([len(kernel.asm["cubin"]), kernel.metadata.shared]))
"""


def test_the_triton_kernel_compiles_for_sm_90_within_a_small_cards_shared_memory(tmp_path):
    pytest.importorskip("triton")
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    lines = subprocess.check_output([sys.executable, "-c", COMPILE], env=environment).splitlines()
    assert [code > 0 and shared < 99_000 for code, shared in map(json.loads, lines)] == [True] * 3
