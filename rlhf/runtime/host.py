"""A command runs in somebody else's process, such as a notebook's, and leaves its settings as it found them."""

import csv
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from rlhf.distributed.launcher import cpu_threads
from rlhf.runtime import allocator
from rlhf.runtime.process import quiet, threads

# oneDNN and PyTorch's wrapper of it each keep kernels for 1024 shapes, and read these on first use. Packed rows
# seldom repeat a shape, so over a run the stale kernels, and the holes between them, would double the memory.
_ENVIRONMENT = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "64", "LRU_CACHE_CAPACITY": "64"}
# An FSDP launch sets this, and transformers then leaves a model's weights unread on all processes but the first.
_EMPTY_MODELS = "FSDP_CPU_RAM_EFFICIENT_LOADING"


@contextmanager
def borrowed(seed: int | None = None) -> Iterator[None]:
    """Sets the process up for a command, and puts its settings back afterwards. Blocks can nest.

    With a `seed`, torch's global generators start from it. Without one they are left alone.
    """
    with (
        without_torch(),
        quiet(),
        _default_modes(),
        _seeded(seed),
        threads(cpu_threads()),
        allocator.tuned(),
    ):
        yield


@contextmanager
def without_torch() -> Iterator[None]:
    """The part of `borrowed` for a command that loads no model, and so need not wait for torch's import."""
    with ExitStack() as undo:
        undo.callback(csv.field_size_limit, csv.field_size_limit())  # reading a spreadsheet raises it
        for name in _ENVIRONMENT.keys() - os.environ.keys():
            os.environ[name] = _ENVIRONMENT[name]
            undo.callback(os.environ.pop, name, None)
        if _EMPTY_MODELS in os.environ:
            undo.callback(os.environ.update, {_EMPTY_MODELS: os.environ.pop(_EMPTY_MODELS)})
        yield


@contextmanager
def _default_modes() -> Iterator[None]:
    """Gradients on, autocast off, and new tensors in fp32 on the CPU."""
    import torch

    with ExitStack() as undo:
        undo.enter_context(torch.inference_mode(False))
        undo.enter_context(torch.enable_grad())
        for device in ("cpu", "cuda"):
            undo.enter_context(torch.autocast(device, enabled=False))
        undo.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        if torch.get_default_device().type != "cpu":  # a device's block slows every operator down
            undo.enter_context(torch.device("cpu"))
        yield


@contextmanager
def _seeded(seed: int | None) -> Iterator[None]:
    import torch

    with torch.random.fork_rng(range(torch.cuda.device_count()), enabled=seed is not None, device_type="cuda"):
        if seed is not None:  # `torch.manual_seed` would also seed the kinds of device that are not put back
            torch.default_generator.manual_seed(seed)
            torch.cuda.manual_seed_all(seed)
        yield
