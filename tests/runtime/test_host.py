"""A call works whatever its host has set, and leaves the host's settings as they were."""

import csv
import logging
import os
import platform
import subprocess
import sys
from contextlib import contextmanager, nullcontext
from unittest.mock import patch

import pytest
import torch
import transformers
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState, PartialState
from huggingface_hub.utils import are_progress_bars_disabled, disable_progress_bars

from rlhf.distributed.launch import Launched
from rlhf.runtime.host import borrowed
from rlhf.runtime.process import quiet_libraries, threads

LIBRARIES = ("transformers", "huggingface_hub", "accelerate")
STATES = [kind._shared_state for kind in (PartialState, AcceleratorState, GradientState)]


def settings():
    return {
        "generators": [state.tolist() for state in (torch.get_rng_state(), *torch.cuda.get_rng_state_all())],
        "levels": [logging.getLogger(name).level for name in LIBRARIES],
        "bars": [transformers.logging.is_progress_bar_enabled(), *map(are_progress_bars_disabled, (None, "mine"))],
        "threads": torch.get_num_threads(),
        "environment": dict(os.environ),
        "csv": csv.field_size_limit(),
        "modes": modes(),
        "accelerate": [dict(state) for state in STATES],
    }


def modes():
    product = torch.ones(1, 1, requires_grad=True) @ torch.ones(1, 1)
    return product.requires_grad, product.is_inference(), product.dtype, product.device.type


@pytest.fixture
def host():
    """A process whose libraries talk, and that has not used Accelerate."""
    for name in LIBRARIES:
        logging.getLogger(name).setLevel(logging.INFO)
    transformers.logging.enable_progress_bar()
    disable_progress_bars("mine")
    with patch.dict(STATES[0], clear=True), patch.dict(STATES[1], clear=True), patch.dict(STATES[2], clear=True):
        yield
    quiet_libraries()


@contextmanager
def doubles():
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


@contextmanager
def meta_device():
    torch.set_default_device("meta")
    try:
        yield
    finally:
        torch.set_default_device(None)


MODES = {
    "none": nullcontext,
    "no_grad": torch.no_grad,
    "inference_mode": torch.inference_mode,
    "autocast": lambda: torch.autocast("cpu"),
    "default dtype": doubles,
    "default device": meta_device,
    "device block": lambda: torch.device("meta"),
}


@pytest.mark.parametrize("mode", MODES.values(), ids=MODES)
def test_inside_are_torchs_defaults_and_after_a_failure_the_hosts_settings(mode, host):
    with mode(), threads(1):
        before = settings()
        with pytest.raises(ZeroDivisionError), borrowed(3):
            assert modes() == (True, False, torch.float32, "cpu")
            assert torch.equal(torch.rand(4), torch.rand(4, generator=torch.Generator().manual_seed(3)))
            assert settings()["levels"] == [logging.ERROR] * 3 and settings()["bars"] == [False, True, True]
            torch.set_num_threads(2)
            csv.field_size_limit(5)
            raise ZeroDivisionError
        assert settings() == before


def test_an_inner_block_turns_gradients_on_again_and_goes_on_with_the_outer_ones_numbers(host):
    with borrowed(3):
        drawn = []
        for _ in range(2):
            with torch.no_grad(), borrowed():
                assert torch.is_grad_enabled()
                drawn.append(torch.rand(1))
        assert settings()["levels"] == [logging.ERROR] * 3
    assert torch.equal(torch.cat(drawn), torch.rand(2, generator=torch.Generator().manual_seed(3)))


def test_the_hosts_own_cap_on_onednn_stands(monkeypatch):
    monkeypatch.setenv("LRU_CACHE_CAPACITY", "7")
    with borrowed():
        assert os.environ["LRU_CACHE_CAPACITY"] == "7"
    assert os.environ["LRU_CACHE_CAPACITY"] == "7"


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's allocator is tuned")
def test_freed_memory_is_kept_until_the_outermost_block_ends():
    code = """
import psutil
from rlhf.runtime.allocator import tuned

def kept(allocate):
    if allocate:
        b"x" * 200_000_000
    print(psutil.Process().memory_info().rss - start > 100e6)

start = psutil.Process().memory_info().rss
with tuned():
    with tuned():
        kept(allocate=True)
    kept(allocate=False)
kept(allocate=False)
kept(allocate=True)
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["True"] * 2 + ["False"] * 2


def use_a_cluster(folder):
    cluster = Launched(["tensorboard"], folder)
    cluster.start_tracking({}, "id", 0)
    cluster.track(1, {"loss": 1.0})
    assert cluster.gather([1]) == [1]
    cluster.end_tracking()


def test_the_host_makes_its_own_accelerator_after_ours_and_keeps_it(host, tmp_path):
    use_a_cluster(tmp_path)
    assert not any(STATES)
    accelerator = Accelerator(cpu=True, mixed_precision="bf16", gradient_accumulation_steps=4)
    before = settings()
    use_a_cluster(tmp_path)
    assert settings() == before
    assert (accelerator.mixed_precision, accelerator.gradient_accumulation_steps) == ("bf16", 4)


def test_launched_calls_and_their_host_share_one_process_group(tmp_path):
    (script := tmp_path / "script.py").write_text("""
import torch
from accelerate import Accelerator
from rlhf.distributed.launch import Launched

def call():
    cluster, total = Launched(), torch.ones(1)
    cluster.sum_in_place([total])
    assert cluster.gather([cluster.rank]) == [0, 1] and total == 2
    return torch.distributed.group.WORLD

group = call()
accelerator = Accelerator(cpu=True, mixed_precision="bf16")
assert call() is group
assert accelerator.gather(torch.tensor([accelerator.process_index])).tolist() == [0, 1]
del group  # or its threads outlive the interpreter
accelerator.end_training()
""")
    line = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc_per_node=2", script]
    subprocess.run(line, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, check=True, timeout=600)
