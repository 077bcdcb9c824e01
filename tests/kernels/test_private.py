"""These fail when a library changes something that it never promised to keep."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

from rlhf.kernels import private
from rlhf.kernels.matmul import has_bf16
from rlhf.models import Policy
from tests import tiny


@pytest.mark.skipif(not private.HAS_ONEDNN, reason="oneDNN is used on x86 only")
def test_onednn_multiplies_plain_transposed_and_packed_weights():
    inputs, weight, bias = torch.randn(2, 5, 8), torch.randn(6, 8), torch.randn(6)
    for form in (weight, weight.T.contiguous().T, private.onednn_pack(weight)):
        torch.testing.assert_close(private.onednn_linear(inputs, form, bias), inputs @ weight.T + bias)
    assert torch.equal(private.onednn_pack(weight).to_dense(), weight)


@pytest.mark.skipif(not (private.HAS_ONEDNN and has_bf16(torch.device("cpu"))), reason="needs oneDNN in bf16")
def test_products_of_ever_new_shapes_do_not_pile_up_kernels():
    code = """
import psutil, torch, rlhf.kernels.private as private, rlhf.runtime.host as host
(block := host.without_torch()).__enter__()
inputs, weight = torch.ones(2, 1200, 300, dtype=torch.bfloat16)
for rows in range(1200, 200, -1):
    private.onednn_linear(inputs[:rows], weight[:300], None)
    if rows in (900, 201):
        print(psutil.Process().memory_info().rss)
"""
    early, late = map(int, subprocess.check_output([sys.executable, "-c", code]).split())
    assert late - early < 20e6


def test_flash_attention_takes_our_arguments_and_has_a_gradient():
    queries, keys = (torch.empty(n, heads, 8, device="meta", requires_grad=True) for n, heads in ((5, 4), (9, 2)))
    bounds = (torch.empty(3, dtype=torch.int32, device="meta"),) * 2
    mixed = private.flash_attention((queries, keys, keys), bounds, (3, 6), 0.5, window=4)
    assert [each.shape for each in torch.autograd.grad(mixed.sum(), (queries, keys))] == [queries.shape, keys.shape]


@pytest.mark.parametrize(("window", "earlier_keys"), [(None, None), (1, 0), (4, 3)])
def test_flash_attention_is_causal_and_its_window_leaves_out_the_querys_own_key(window, earlier_keys):
    given = {}

    class Spy(private.DispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            given.update(zip((each.name for each in operator._schema.arguments), args, strict=False), **kwargs or {})
            return operator(*args, **kwargs or {})

    states, bounds = torch.empty(5, 2, 8, device="meta"), torch.empty(2, dtype=torch.int32, device="meta")
    with Spy():
        private.flash_attention((states,) * 3, (bounds,) * 2, (3, 5), 0.5, window)
    assert [given[name] for name in ("is_causal", "dropout_p", "scale", "max_q", "max_k")] == [True, 0, 0.5, 3, 5]
    assert given.get("window_size_left") == earlier_keys and not given.get("window_size_right")


def test_the_parts_of_a_split_may_be_written_to_under_autograd():
    source = torch.tensor([1.0, 2.0, 3.0], requires_grad=True)
    first, rest = private.writable_split(2 * source, [1, 2])
    (first.sum() + rest.clamp_(max=5).sum()).backward()
    assert source.grad.tolist() == [2, 2, 0]


def test_a_write_changes_a_tensors_version():
    tensor = torch.zeros(1)
    before = private.version(tensor)
    tensor += 1
    assert private.version(tensor) != before


@pytest.mark.skipif(sys.platform != "linux", reason="reads the process's map of memory")
def test_a_loaded_model_does_not_keep_its_file_mapped(tmp_path):
    folder = tiny.save(tmp_path)
    policy = Policy.load(folder, tiny.compute(), lora_rank=0)
    assert policy.weights.trainable
    assert folder not in Path("/proc/self/maps").read_text()


def test_the_config_names_the_attention_in_use(model):
    loaded = tiny.stock(model())
    assert private.attention_name(loaded.config) == "eager"
    loaded.set_attn_implementation("sdpa")
    assert private.attention_name(loaded.config) == "sdpa"
